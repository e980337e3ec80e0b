"""The Containerfile's steps, on a base image that is made here. It has no CUDA."""

import re

import pytest

from tests.support import jobs, slurm

pytestmark = [pytest.mark.recipes, pytest.mark.timeout(3600)]

CERTIFICATES = "/usr/local/share/ca-certificates"  # A site's own, for its mirrors.


def test_the_demo_trains_in_the_image(tmp_path):
    slurm.require("debootstrap", "buildah")

    def run(*command):
        return jobs.Task(command).expect(seconds=1500).out.strip()

    def buildah(*arguments):
        return run("buildah", f"--root={tmp_path}/images", f"--runroot={tmp_path}/run", *arguments)

    run(
        "debootstrap",
        "--variant=minbase",
        "--include=ca-certificates",
        "bookworm",
        base := tmp_path / "base",
    )
    run("cp", "--recursive", "--parents", CERTIFICATES, base)
    run("chroot", base, "update-ca-certificates")
    buildah("add", empty := buildah("from", "scratch"), base, "/")
    buildah("commit", empty, "base")
    settings = "--build-arg=BASE=localhost/base", "--build-arg=EXTRAS=buckets", "--pull-never"
    buildah("build", "--isolation=chroot", *settings, "--tag=rn50", jobs.ROOT)
    container = buildah("from", "--pull-never", "localhost/rn50")
    said = buildah("run", "--isolation=chroot", container, "rn50", "train", "--config=demo")
    assert float(re.search(r"The best top-1 was ([\d.]+)%", said)[1]) > 80
