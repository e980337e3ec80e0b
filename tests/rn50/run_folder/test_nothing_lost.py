"""No command replaces what the user has made, and no stored file has the user's secrets."""

import json
import shutil

import pytest

import rn50
from rn50.config import redaction
from rn50.errors import InputError
from rn50.outputs import Output
from tests.support import jobs, tables
from tests.support.layouts import put

SECRETIVE = """
import functools
import private
from tests.support import one_layer

def send(url, row, token=None):
    raise ConnectionError(f"404 for {url}")

def get_config():
    config = one_layer.get_config()
    config.loggers = [functools.partial(send, private.HOOK, token=private.HOOK)]
    config.extra = {"token": private.HOOK, "wandb_api_key": "", "num_tokens": 7}
    return config
"""


def test_a_command_replaces_only_its_own_unedited_output(tmp_path):
    path = tmp_path / "out.csv"
    for content in ("first", "second"):
        Output.checked(str(path), "predict", False, ".csv").write(content)
    for command, content in (("eval", "second"), ("predict", "edited")):
        with pytest.raises(InputError, match="replace it with --overwrite"):
            Output.checked(str(put(path, content)), command, False, ".csv")
    Output.checked(str(path), "predict", True, ".csv").write("third")
    assert path.read_text() == "third"


def test_no_command_takes_the_users_file_or_the_runs_report(reference, folders, tmp_path):
    run, mine = shutil.copytree(reference, tmp_path / "run"), put(tmp_path / "mine.csv", "a,b")
    jobs.rn50("report", run).expect()
    before = jobs.snapshot(tmp_path)
    for command in (
        ("predict", f"--weights={run}", folders, f"--output={mine}"),
        ("report", run, f"--csv={mine}"),
        ("data", folders, f"--list={mine}"),
        ("eval", f"--weights={run}", f"--data={folders}", f"--report={run}/report.html"),
    ):
        assert "--overwrite" in jobs.rn50(*command).expect(2).err
    assert jobs.snapshot(tmp_path) == before


def test_an_edited_report_is_kept_by_the_command_and_by_the_run(folders, tmp_path):
    run, settings = tmp_path / "run", {"config": jobs.ONE_LAYER, "steps": 2}
    jobs.train(folders, run, stop_at_step=1, **settings).expect()
    page = run / "report.html"
    page.write_text(edited := page.read_text().replace("<h1>", "My notes<h1>", 1))
    assert "--overwrite" in jobs.rn50("report", run).expect(2).err
    jobs.train(folders, run, **settings).expect()
    assert page.read_text() == edited
    jobs.rn50("report", run, "--overwrite").expect()
    assert "My notes" not in page.read_text()


def test_an_export_never_replaces_its_input(reference, tmp_path):
    for _ in range(2):
        file = rn50.export(reference, tmp_path / "w.safetensors")
    with pytest.raises(InputError, match="holds the weights that are exported"):
        rn50.export(file, file, overwrite=True)


def test_a_run_leaves_a_projects_own_metrics_alone(folders, tmp_path):
    mine = put(tmp_path / "metrics.jsonl", '{"accuracy": 1}')
    assert (
        f"{mine} is another program's"
        in jobs.train(folders, tmp_path, config=jobs.ONE_LAYER).expect(2).err
    )
    assert list(tmp_path.iterdir()) == [mine]


def test_rn50s_own_tables_are_never_taken_for_labels(reference, tmp_path):
    tables.photos(flat := tmp_path / "a/flat", "{n}.jpg")
    jobs.rn50("predict", f"--weights={reference}", ".", "--output=pred.csv", cwd=flat).expect()
    assert "no label file" in tables.refusal(flat)
    assert "rn50's own predictions" in tables.refusal(flat / "pred.csv")

    tables.photos(tmp_path / "set", "{name}/img{n}.jpg")
    for _ in range(2):
        jobs.rn50("data", "set", "--list=all.csv", cwd=tmp_path).expect()
    (listed := tmp_path / "all.csv").write_text(listed.read_text().replace(",ant,", ",é,", 1))
    assert "all.csv may give" in jobs.rn50("data", "set", cwd=tmp_path).expect(2).err


def test_no_secret_is_stored_and_a_private_file_stays_private(folders, tmp_path):
    put(tmp_path / "private.py", "HOOK = 'sesame1'").chmod(0o600)
    config, run = put(tmp_path / "mine.py", SECRETIVE), tmp_path / "run"
    jobs.train(folders, run, config=config, steps=1, extra__wandb_api_key="sesame2").expect()
    (copy,) = (path for path, (content, _) in jobs.snapshot(run).items() if b"sesame" in content)
    assert (copy.name, copy.stat().st_mode & 0o777) == ("private.py", 0o600)
    stored = json.loads((run / "config.json").read_text())["config"]
    assert (stored["loggers"], stored["extra.num_tokens"]) == (["send"], 7)


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("extra.HF_TOKEN", "abc", "<hidden>"),
        ("extra.accessKey", "abc", "<hidden>"),
        ("extra.header", "Authorization: Bearer abc", "Authorization: Bearer <hidden>"),
        ("metrics", {"m": "f(token=1:a)"}, {"m": "f(token=<hidden>)"}),
        ("extra.token_mixer", "attention", "attention"),
        ("extra.tokenizer", "bpe", "bpe"),
        *((f"extra.{name}", "a1b2", "<hidden>") for name in ("token_wandb", "token2", "wandbkey")),
        *((f"extra.{name}", "a1b2", "<hidden>") for name in ("github_pat", "jwt", "access_key_id")),
        ("extra.password", 918273645, "<hidden>"),
        *(("extra.key_layer", own, own) for own in (64, "layer4.1.conv2", "avg+CLS", "val/top1")),
        ("extra.keypoints", "a1b2", "a1b2"),
        ("extra.url", "https://host/a?sv=1&sig=a%2B1", "https://host/a?sv=1&sig=<hidden>"),
        ("extra.url", "hooks.slack.com/services/T0/B0/x", "hooks.slack.com/services/<hidden>"),
        ("extra.monkey", "yes", "yes"),
        (
            "extra.server",
            "https://me:abc@host/x?token=abc&y=1",
            "https://<hidden>@host/x?token=<hidden>&y=1",
        ),
        ("loss", "focal(gamma=2, password=abc)", "focal(gamma=2, password=<hidden>)"),
        ("model.module", "ViT(tokens=196, class_token=True)", "ViT(tokens=196, class_token=True)"),
    ],
)
def test_what_counts_as_a_secret(name, value, shown):
    assert redaction.hidden(name, value) == redaction.hidden(name, shown) == shown
