import json

import pytest

from rn50.planning import estimates, program
from rn50.planning.cards import CARDS
from tests.support import jobs

# What rn50_4gpu compiles to for 4 H100s. Lower a figure when a change earns it.
BUDGET = {"bytes_per_image": 333.2e6, "all_reduces": 4, "temporary_memory_bytes": 7.60e9}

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
    assert program.kernels(PROGRAM) == [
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


def test_without_the_cuda_wheels_or_with_an_unknown_card_it_says_what_to_do():
    task = jobs.rn50("plan", "--config=rn50_4gpu", fault="lack_cuda()")
    assert "jax[cuda12]" in task.expect(2).err
    assert "a100" in jobs.rn50("plan", "--config=demo", "--gpu=z80").expect(2).err


@pytest.mark.cuda
def test_the_step_for_4_h100s_has_not_grown():
    found = plan("--config=rn50_4gpu", "--gpu=h100")
    for key, budget in BUDGET.items():
        assert 0.9 * budget <= found[key] <= 1.03 * budget, key
    assert found["fits"]
    assert found["estimates"]["scaling"][-1]["devices"] == 1024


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
