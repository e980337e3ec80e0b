import json
import sys

import numpy as np
import pytest

from rn50 import config_file
from rn50.cluster.cards import CARDS
from rn50.diagnostics import estimates, hlo
from rn50.training.schedule import Schedule
from tests.support import jobs

# What rn50_4gpu compiles to for 4 H100s. Lower a figure when a change earns it.
BUDGET = {"bytes_per_image": 312.1e6, "all_reduces": 4, "temporary_memory_bytes": 7.67e9}

PROGRAM = """
%sliced (p: f32[1000]) -> f32[10] {
  %p = f32[1000]{0} parameter(0)
  %part = f32[10]{0} slice(%p), slice={[0:10]}
  ROOT %negated = f32[10]{0} negate(%part)
}

%body (b: bf16[50]) -> bf16[50] {
  %b = bf16[50]{0} parameter(0)
  ROOT %copy = bf16[50]{0} copy(%b)
}

%rare (r: bf16[50]) -> bf16[50] {
  %r = bf16[50]{0} parameter(0)
  ROOT %doubled = bf16[50]{0} add(%r, %r)
}

ENTRY %main (x: f32[1000], y: bf16[50]) -> f32[10] {
  %x = f32[1000]{0} parameter(0)
  %y = bf16[50]{0} parameter(1)
  %fusion = f32[10]{0} fusion(%x), kind=kLoop, calls=%sliced
  %conv = (bf16[5,4]{1,0}, u8[9999]{0}) custom-call(%y, %y), custom_call_target="__cudnn$convForward"
  %loop = bf16[50]{0} while(%y), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %either = bf16[50]{0} conditional(%x, %y, %y), branch_computations={%rare, %body}
  %start = f32[10]{0} all-reduce-start(%fusion), to_apply=%sum
  ROOT %done = f32[10]{0} all-reduce-done(%start)
}
"""  # noqa: E501


def plan(*arguments):
    return json.loads(jobs.rn50("plan", "--json", *arguments).expect(seconds=600).out)


def test_bytes_are_each_kernels_inputs_and_outputs():
    assert hlo.kernels(PROGRAM) == [
        ("fusion", "other", 40 + 40, 1),
        ("conv", "convolution", 200 + 40, 1),
        ("copy", "other", 100 + 100, 3),
        ("copy", "other", 100 + 100, 1),
        ("start", "all-reduce", 40 + 40, 1),
    ]


def test_the_estimate_follows_its_stated_assumptions():
    work = estimates.Work(256, 1, 80 * 10**9, 6e12, True, 1000, 4, 10**8)
    alone = estimates.images_per_second(work, CARDS["h100"], 1)
    assert alone == pytest.approx(256 / (80e9 / (0.6 * 3352e9) + 1000 * 3e-6))
    efficiency = [
        estimates.images_per_second(work, CARDS["h100"], n) / n / alone for n in (8, 1024)
    ]
    assert 1 > efficiency[0] > efficiency[1] > 0.9


def minutes(has_squares=True, **settings):
    """Of `mosaic` on 16 cores, with a GPU that takes 2,048 images a second at 176 px."""
    settings |= {} if has_squares else {"data__decoded_max_size": 0}
    schedule = Schedule.from_config(config_file.load("mosaic", jobs.overrides(settings)), 1_280_000)
    setting = estimates.Setting(1, 16, validation_images=50_000)
    return estimates.estimate_run(schedule, setting, lambda size, _: 2048 * (176 / size) ** 2)


def test_a_runs_minutes_are_its_stages_its_evaluations_and_its_waits_for_the_compiler():
    found = minutes()
    sizes = np.array([88] * 4 + [96, 120, 144, 168, 176, 176])  # For 1,750 steps each.
    assert found["training_minutes"] == pytest.approx(1750 * ((sizes / 176) ** 2).sum() / 60)
    assert found["compiling_minutes"] == 1.5  # Only the first: the rest are ready in time.
    assert found["evaluating_minutes"] == pytest.approx(
        10 * 1e5 / (3 * 2048 / (224 / 176) ** 2) / 60
    )
    assert found["minutes"] == pytest.approx(
        found["training_minutes"] + found["evaluating_minutes"] + 1.5
    )
    assert minutes(compile_ahead=False)["compiling_minutes"] == 6 * 1.5 + 0.5
    assert 8 < minutes(steps=100)["compiling_minutes"] < 6 * 1.5 + 0.5


def test_each_stage_names_its_limit():
    def limits(**options):
        return [
            (s["source"], s["limit"]) for s in minutes(data__antialias=True, **options)["stages"]
        ]

    assert limits() == [("squares", "gpu")] * 5 + [("originals", "gpu")]
    assert limits(data__resident=True) == [("devices", "gpu")] * 5 + [("originals", "gpu")]
    assert limits(has_squares=False) == [("originals", "input")] + [("originals", "gpu")] * 5


def test_without_the_cuda_wheels_or_with_an_unknown_card_it_says_what_to_do():
    task = jobs.rn50("plan", "--config=rn50_4gpu", fault="lack_cuda()")
    assert "jax[cuda12]" in task.expect(2).err
    assert "a100" in jobs.rn50("plan", "--config=demo", "--gpu=z80").expect(2).err


@pytest.mark.cuda
def test_the_step_for_4_h100s_has_not_grown():
    found = plan("--config=rn50_4gpu", "--gpu=h100")
    for key, budget in BUDGET.items():
        assert 0.9 * budget <= found[key] <= 1.03 * budget, key
    assert found["bytes_per_image"] <= 315e6
    assert found["fits"]
    assert found["estimates"]["scaling"][-1]["devices"] == 1024


@pytest.mark.cuda
def test_with_squares_and_16_cores_an_h100_mosaic_never_waits_for_its_input():
    found = plan("--config=mosaic", "--gpu=h100", "--config.devices=4", "--cores=64")
    assert [stage["limit"] for stage in found["estimates"]["stages"]] == ["gpu"] * 6
    assert found["minutes"] > found["estimates"]["training_minutes"] > 0
    assert found["fits"]


@pytest.mark.cuda
def test_the_one_gpu_config_fits_16_gb_even_in_float32():
    found = plan("--config=rn50_1gpu", "--gpu=t4", "--config.precision=float32")
    assert (found["precision"], found["fits"], found["all_reduces"]) == ("float32", True, 0)


@pytest.mark.cuda
def test_what_does_not_fit_an_a100_is_said():
    flags = "--config.data.train_size=2048", "--config.batch_size=256", "--config.devices=1"
    task = jobs.rn50("plan", "--config=demo", "--gpu=a100", *flags).expect()
    assert "It does not fit" in task.out
    assert "Estimated, not measured" in task.out


@pytest.mark.cuda
@pytest.mark.parametrize("card", ["v100", "p100"])
def test_the_step_compiles_in_float16_for_cards_before_turing(card):
    found = plan("--config=demo", f"--gpu={card}")
    assert (found["precision"], found["fits"]) == ("float16", True)


@pytest.mark.cuda
def test_imagenets_squares_are_counted_on_8_h100s_and_do_not_fit_on_2():
    small = "--config=demo", "--config.data.path=absent", "--config.batch_size=2048"
    flags = *small, "--config.data.resident", "--config.data.decoded_max_size=28"
    found = plan(*flags, "--config.devices=8")
    assert found["resident"] == {
        "shards": 8,
        "train_bytes": 160_146 * 256**2 * 3,
        "validation_bytes": 25 * 256 * 28**2 * 3,
        "exchanged_bytes_per_step": 224 * 28**2 * 3,
    }
    assert (found["fits"], found["peak_memory_bytes"] > 31.5e9) == (True, True)
    assert "It does not fit" in jobs.rn50("plan", *flags, "--config.devices=2").expect().out


@pytest.mark.cuda
def test_cutting_batches_on_8_h100s_takes_no_more_memory_than_is_counted():
    code = """
import functools, jax
from input_pipeline.loading.preloading import Crops
from rn50.config import DataConfig
from rn50.data import resident as residency
from rn50.cluster import cards
from rn50.diagnostics import compiler
from rn50.parallel import cropping, layout, resident
eight, store = layout.Layout(2048, 256, 1, 8), resident.ResidentImages(1_281_167, (256, 256), 8)
shape, like = (residency.steps_at_once(eight, 168), 1, 1, 256), jax.ShapeDtypeStruct
crops = Crops(like(shape, "i4"), like((*shape, 4), "f4"), like(shape, bool), like(shape, "i4"))
cut = functools.partial(store.batches, cropping.Resize(168, True), False)
given = like(store.rows, "u1"), crops
compiled = compiler.compile_for(cards.CARDS["h100"], 8, lambda _, own: cut(*own), (), given, False)
counted = residency.Footprint(DataConfig(train_size=168), eight, store, 0).working_bytes
print((compiled.peak_bytes - store.device_bytes) / counted)"""
    assert 0.3 < float(jobs.Task([sys.executable, "-c", code]).expect().out) < 1
