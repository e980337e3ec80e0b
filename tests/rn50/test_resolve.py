"""A run is decided once, and quickly."""

import dataclasses

import pytest

import rn50
from rn50.config import settings
from rn50.resolve import resolve
from tests.support import jobs


def test_nothing_can_change_a_resolved_config_and_the_record_says_what_was_settled(folders):
    run = resolve(rn50.load_config(jobs.TINY, data__path=folders, batch_size=128))
    assert (run.config.batch_size, run.record["asked"]) == (68, {"batch_size": 128})
    assert run.record["config"] == settings.to_dict(run.config)
    assert run.spec.classes == run.dataset.manifest.classes == ("ant", "bee", "cat")
    for section in (run.config, run.config.data, run.spec.architecture):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(section, dataclasses.fields(section)[0].name, None)
    assert rn50.load_config(run.config, data__flip=False).data.flip is False  # A copy is free.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--config=demo", "--config.data.path=./absent"], "does not exist"),
        (["train", "--config=demo", "--config.data.path=.", "--workdir=../run"], "No dataset in"),
        (["bench", "--config=rn50_4gpu", "--config.data.path=synthetic"], "wants 4 GPUs"),
        (["eval", "--weights=w", "--data=./absent"], "does not exist"),
        (["prepare", "--data=./absent", "--output=out"], "does not exist"),
        (["export", "--weights=w", "--output=w.txt"], "must end in"),
    ],
)
def test_bad_input_is_refused_before_any_large_library_is_imported(arguments, message, tmp_path):
    env = jobs.without(tmp_path / "absent packages", "jax", "flax", "tensorflow")
    (tmp_path / "empty").mkdir()
    assert message in jobs.rn50(*arguments, env=env, cwd=tmp_path / "empty").expect(2).err
