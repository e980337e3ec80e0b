"""The training loop. `training/step.py` has the update that it repeats."""

import contextlib
import functools
import itertools

import jax

from rn50.config import tuning
from rn50.data.batches import PrefetchBuffer
from rn50.data.resident import batches_for
from rn50.errors import HOW_TO_RESUME, InputError, RunError, StoppedError
from rn50.loop.compiling import MappedStep, Precompiler
from rn50.loop.monitoring import STEPS_IN_FLIGHT, BadImages, ProfileWindow, StepTracker
from rn50.loop.saving import Saver
from rn50.models.classifier import Classifier
from rn50.models.spec import Tree
from rn50.parallel.replicas import Packed
from rn50.parallel.state import DeviceBatch, TrainState
from rn50.reporting.reporter import Reporter
from rn50.resolve import Resolved
from rn50.run_folder.folder import RunFolder
from rn50.run_folder.metrics import EvalRecord, Evaluations
from rn50.startup import runtime
from rn50.supervision import job
from rn50.training import evaluation, preparation
from rn50.training.objective import Teacher
from rn50.training.step import TrainStep
from rn50.weights import trained


class Trainer:
    """Trains a resolved run on this process's devices.

    Every process runs this loop, and saves, evaluates and stops at the same steps.
    """

    def __init__(
        self,
        run: Resolved,
        update: TrainStep,
        folder: RunFolder,
        reporter: Reporter,
        evaluations: Evaluations,
    ) -> None:
        config = run.config
        self.run, self.update, self.schedule = run, update, update.schedule
        self.folder, self.reporter, self.evaluations = folder, reporter, evaluations
        self.replicas = update.rule.replicas(update.state_shapes, jax.local_devices())
        self.batches = batches_for(config, run.dataset, run.layout, run.devices)

        together, self.precompiler = runtime.may_compile_apart(run.devices), Precompiler()
        self.compiles_ahead = config.compile_ahead and together
        eval_step = functools.partial(evaluation.eval_step, update.classifier, config.metrics)
        parts = self.replicas, self.batches.blank, self.precompiler
        self.train_step = MappedStep(update, *parts, updates=True, together=together)
        self.eval_step = MappedStep(eval_step, *parts, updates=False, together=together)

        data, most_bad = run.record["data"], config.data.max_bad_fraction
        self.saver = Saver(folder, update, self.replicas, evaluations)
        self.bad_images = BadImages(folder.held, self.batches.bad_images, data, most_bad)
        self.profile = ProfileWindow(config.profile, folder.held, self.schedule.last_step)

    def first_state(self, restored: TrainState | None, variables: Tree) -> Packed:
        """Puts the leader's `restored` state on all devices, or a new one from any `variables`."""
        job.phase("preparing the weights", compiling=True)
        with self.reporter.times.spent("starting"):
            state = restored and self.update.with_teacher(restored)
            if job.is_leader() and not state:
                state = preparation.first_state(self.update, variables, self.batches.sample)
            job.barrier("weights ready")
            return self.replicas.put(state)

    def train(self, state: Packed, start: int) -> int:
        """Trains from `start` finished steps. Returns the step at which it ends."""
        with contextlib.closing(self.profile), self.saver, contextlib.closing(self.precompiler):
            self._load_images(start)
            if self.schedule.evaluates_at(start) and start not in self.evaluations.by_step:
                self._evaluate(start, state, None)  # It was cut short last time.
            return start if self.evaluations.early_end_at(start) else self._loop(state, start)

    def _loop(self, state: Packed, start: int) -> int:
        schedule, stages = self.schedule, list(self.schedule.stages(start))
        streamed = any(self.batches.streams_at(size) for _, size in stages)
        tracker = StepTracker(schedule, self.reporter, streamed)
        on_host = itertools.chain.from_iterable(itertools.starmap(self.batches.training, stages))
        batches = PrefetchBuffer(on_host, self.replicas, STEPS_IN_FLIGHT * (job.launch.count > 1))

        step = start
        for step, batch in enumerate(tracker.feed(batches), start + 1):
            state, metrics = self.train_step(state, batch)
            tracker.record(step, metrics)
            if step == start + 1 and self.compiles_ahead:
                self._compile_ahead(step)
            self.profile.after(step, state)

            request = job.safe_point()
            # Saving comes before evaluating, so a fault in the evaluation loses no step.
            if saves := self.saver.due(step) or request.save:
                tracker.drain()
                with self.reporter.times.spent("saving"):
                    state = self.saver.save(step, state)
            if saves or schedule.logs_at(step):
                self.folder.require_own()
                self.bad_images.review()
            self._stop_if_asked(request, step, batches.failure)

            if schedule.evaluates_at(step):
                self._evaluate(step, state, batches.failure)
                if self.evaluations.early_end_at(step):
                    return step
        if batches.failure:
            raise batches.failure
        return step

    def _evaluate(self, step: int, state: Packed, failure: RunError | None) -> None:
        def sums_of(batch: DeviceBatch) -> list[evaluation.Sums]:
            self._stop_if_asked(job.safe_point(), step, failure)
            if self.eval_step.is_compiled(batch.images.shape[-2]):
                return list(self.eval_step(agreed, batch))
            with self.reporter.times.spent("compiling"):
                return list(jax.block_until_ready(self.eval_step(agreed, batch)))

        with self.reporter.times.spent("evaluating"):
            job.phase("evaluating", on_devices=True)
            agreed = self.replicas.agreed(state)
            totals = evaluation.add_up(
                sums_of, PrefetchBuffer(self.batches.evaluation(), self.replicas)
            )
            self.bad_images.review()
        record = EvalRecord.of(step, evaluation.scores_of(totals))
        self.saver.add_evaluation(record)
        self.reporter.record_eval(record)

    def _stop_if_asked(self, request: job.Request, step: int, failure: RunError | None) -> None:
        if request.stop_reason:
            self.saver.finish()
            has_bad_input = any(job.gather("saved", isinstance(failure, InputError)))
            raise (InputError if has_bad_input else StoppedError)(
                f"{request.stop_reason} Saved step {step} and stopped. {HOW_TO_RESUME}"
            )

    def _load_images(self, start: int) -> None:
        """The largest step runs first, so that the devices know how much room it leaves them."""
        sizes = [size for _, size in self.schedule.stages(start, whole=True)]
        if sizes and (self.run.config.data.resident or max(sizes) > sizes[0]):
            with self.reporter.times.spent("compiling"):
                self.train_step.rehearse(max(sizes), sizes[0] if self.compiles_ahead else None)
        with self.reporter.times.spent("starting"):
            self.batches.load(sizes, self.run.devices.on_host)
        self.bad_images.review()

    def _compile_ahead(self, step: int) -> None:
        """Starts compiling all that is needed after that many steps, in the order of need."""
        schedule, eval_size = self.schedule, self.run.config.data.eval_size
        needs = [(steps.start + 1, self.train_step, size) for steps, size in schedule.stages(step)]
        needs.append((schedule.next_evaluation(step), self.eval_step, eval_size))
        for needed_at, mapped, size in sorted(needs, key=lambda need: need[0]):
            if needed_at <= schedule.last_step:
                mapped.compile_ahead(size)


def update_for(run: Resolved, chosen: tuning.Tuning | None = None) -> TrainStep:
    """A run's update, with those speed-ups or else with its config's."""
    config, dataset, teacher = run.config, run.dataset, None
    precision = run.devices.precision.replace("auto", "float32")  # Unsettled in a dry run.
    chosen = chosen or tuning.choose(config.model.tuning, run.devices.platform)
    if run.teacher:
        weights, spec, places = run.teacher
        teacher = Teacher(Classifier(spec), weights.variables, places)
        trained.require_usable(
            weights, teacher.classifier.variable_shapes(), spec.architecture.title
        )
    classifier = Classifier(run.spec, precision, chosen, dataset.label_sets)
    return TrainStep(config, classifier, dataset.train_count, dataset.class_counts, teacher)
