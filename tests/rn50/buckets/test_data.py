"""Data in a bucket is read as the same data in a folder is."""

import numpy as np
import pytest

from input_pipeline.errors import DataError
from input_pipeline.indexing import digests, sources
from input_pipeline.loading import reading
from input_pipeline.loading.square_store import FOLDER, Squares
from rn50.buckets import paths
from tests.support import jobs, layouts, s3

pytestmark = pytest.mark.cluster


def contents(manifest):
    return [reading.read(split, np.arange(len(split))) for split in manifest.splits]


@pytest.mark.parametrize("layout", [name for name in layouts.IN_PLACE if "link" not in name])
def test_each_layout_gives_the_same_manifest_and_images(layout, url, tmp_path):
    path = layouts.write(layout, tmp_path / "data")
    there = paths.as_path(s3.upload(tmp_path, url)) / path.relative_to(tmp_path)
    if "array" in layout.lower():
        with pytest.raises(DataError, match="cannot be read in a bucket"):
            layouts.index_of(there)
        return
    for _ in ("scanned", "cached"):
        layouts.assert_is_the_dataset(index := layouts.index_of(there, cache=tmp_path / "cache"))
    assert index.fingerprint() == layouts.index_of(path).fingerprint()
    assert index.train.name(0).startswith(f"{url}/data/")


def test_a_table_names_images_there_by_their_paths_or_their_urls(url, tmp_path):
    for number in range(4):
        layouts.put(tmp_path / f"images/{number}.png", b"pixels")
    rows = ["image,label", "images/0.png,a", "1.png,b", f"{url}/images/2.png,c", "images/3.png,a"]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    index = layouts.index_of(f"{s3.upload(tmp_path, url)}/labels.csv")
    found = dict(zip(index.train.names_from(url), index.train.labels.tolist(), strict=True))
    assert found == {f"images/{n}.png": n % 3 for n in range(4)}


def test_parquet_is_to_be_downloaded_and_a_compressed_archive_is_prepared_from_there(url, tmp_path):
    parquet, packed = (
        layouts.write(name, tmp_path / "data" / name[:3]) for name in ("Parquet", "tar.gz")
    )
    there = paths.as_path(s3.upload(tmp_path, url))
    with pytest.raises(DataError, match="Download it, convert it with rn50 prepare"):
        layouts.index_of(there / parquet.relative_to(tmp_path))
    jobs.rn50(
        "prepare", f"--data={there / packed.relative_to(tmp_path)}", f"--output={tmp_path}/out"
    ).expect()
    layouts.assert_is_the_dataset(layouts.index_of(tmp_path / "out"))


def test_a_folder_of_over_1000_images_is_listed_whole_and_its_index_is_cached(proxy, url, tmp_path):
    names = [f"many/{n}.png" for n in range(1100)] + ["few/é #?%41+.png"]
    for name in names:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(name)
    s3.upload(tmp_path / "data", url)

    def indexed():
        paths._entries.cache_clear()
        proxy.requests.clear()
        return digests.added(sources.locate(url).index(tmp_path / "cache"), tmp_path / "cache")

    assert sorted(indexed().train.names_from(url)) == sorted(names)
    assert len(set(indexed().train.digests[:, 0])) == 1101
    assert not [request for request in proxy.requests if request[2]]  # It has read no image.
    paths.requests.put(f"{url}/few/new.png", b"new", None)
    assert len(indexed().train) == 1102


def test_prepared_shards_and_squares_are_read_by_ranges(prepared, proxy, url):
    here, there = (sources.locate(str(p)).index(None) for p in (prepared, s3.upload(prepared, url)))
    proxy.requests.clear()
    assert contents(there) == contents(here)
    assert [bool(ranged) for *_, ranged in proxy.requests] == [True] * (70 + 37)
    ours, theirs = (Squares.open(paths.as_path(p) / FOLDER, here.train) for p in (prepared, url))
    np.testing.assert_array_equal(*(s.read(np.arange(70), True) for s in (ours, theirs)))


def test_a_wrong_url_is_named(url):
    with pytest.raises(DataError, match=f"{url}/absent does not exist"):
        sources.locate(f"{url}/absent")
