"""Every job, on every kind of storage."""

import secrets

import fsspec
import numpy as np
import pytest
import safetensors.numpy
from onnx import numpy_helper

import tensorferry
from tensorferry.storage import connect
from tensorferry.storage.base import _Pinned
from tensorferry_jobs import export, migrate, prune, restore, verify
from tensorferry_jobs.cli import execute
from tensorferry_jobs.engine import tasks
from tensorferry_jobs.run import storing
from tests.archives import linear_model, model_of, put, statuses, tree, weights
from tests.lib.storage.sites import Hub, Site
from tests.proxy import Proxy
from tests.servers import AZURE_KEY

MODELS = ["README.md", "a.onnx", "deep/er/b.onnx", "ext/m.onnx", "vocab.model"]
DONE = dict.fromkeys(MODELS, "done")
UNCHANGED = dict.fromkeys(MODELS, "unchanged")


def upload(bucket, prefix, files):
    for name, data in files.items():
        bucket.put(f"{prefix}/{name}", data)


def download(bucket, prefix):
    return {key.removeprefix(f"{prefix}/"): bucket.get(key) for key in bucket.names(f"{prefix}/")}


def test_an_azure_source_is_known_by_its_account(make_bucket):
    bucket = make_bucket("azurite")
    origin = connect(f"{bucket.url}/models/", bucket.options).origin()
    assert origin == f"az://{bucket.name}@testing/models"


def test_a_store_is_not_written_to_another_azure_account_than_its_url_names(
    make_bucket, proxied, source, monkeypatch, capsys
):
    bucket, proxy = proxied(make_bucket("azurite"))
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", bucket.options["connection_string"])
    store = f"abfs://{bucket.name}@mine.dfs.core.windows.net/models.zarr"
    assert execute(["migrate", str(source), store]) == 2
    told = capsys.readouterr().err
    assert "AZURE_STORAGE_CONNECTION_STRING" in told
    assert AZURE_KEY not in told
    assert proxy.requests == []


def test_every_job_runs_within_a_bucket(cloud, source, proxied):
    files = tree(source)
    upload(cloud, "old", files)
    bucket, proxy = proxied(cloud)
    old, store, options = f"{bucket.url}/old", f"{bucket.url}/models.zarr", bucket.options
    both = {"source_options": options, "store_options": options}
    assert statuses(migrate(old, store, **both)) == DONE

    proxy.requests.clear()
    assert statuses(migrate(old, store, **both)) == UNCHANGED
    ranges = [each for each in proxy.requests if {"Range", "x-ms-range"} & set(each.headers)]
    assert not [
        each.path for each in ranges if "/old/" in each.path and "zarr.json" not in each.path
    ]

    files["a.onnx"] = linear_model(7).SerializeToString()
    cloud.put("old/a.onnx", files["a.onnx"])
    assert statuses(migrate(old, store, **both)) == UNCHANGED | {"a.onnx": "done"}
    assert statuses(prune(store, keep=1, store_options=options)) == UNCHANGED | {"a.onnx": "done"}
    assert not cloud.names("models.zarr/models/a.onnx@000001")
    assert statuses(verify(store, source=old, **both)) == DONE

    restore(store, f"{bucket.url}/back", store_options=options, target_options=options)
    assert download(cloud, "back") == download(cloud, "old") == files

    sides = {"source_options": options, "target_options": options, "include": "a.onnx"}
    assert statuses(export(store, f"{bucket.url}/out", to="safetensors", **sides)) == {
        "a.onnx": "done"
    }
    np.testing.assert_array_equal(
        safetensors.numpy.load(cloud.get("out/a.safetensors"))["w"], weights(7)
    )
    model = tensorferry.open_store(store, storage_options=options)["a.onnx"]
    np.testing.assert_array_equal(model.tensors["w"].read(), weights(7))


def test_each_side_has_its_own_credentials_on_worker_processes(make_bucket, source, target):
    old, new = make_bucket("azurite"), make_bucket("minio")
    upload(old, "old", tree(source))
    both = {"source_options": old.options, "store_options": new.options}
    assert statuses(migrate(f"{old.url}/old", new.url, processes=True, workers=1, **both)) == DONE
    restore(new.url, target, store_options=new.options)
    assert tree(target) == tree(source)


def test_a_model_that_is_split_over_tasks_goes_from_s3_to_s3(bucket, source, tiny_chunks):
    bucket.put("old/a.onnx", tree(source)["a.onnx"])
    old, store, options = f"{bucket.url}/old/a.onnx", f"{bucket.url}/models.zarr", bucket.options
    report = migrate(old, store, source_options=options, store_options=options)
    assert statuses(report) == {"a.onnx": "done"}
    restore(store, f"{bucket.url}/back", store_options=options, target_options=options)
    assert download(bucket, "back") == download(bucket, "old")


@pytest.mark.parametrize("is_split", [False, True])
def test_what_locating_a_model_has_read_is_not_requested_again(
    bucket, store, target, monkeypatch, is_split
):
    tensors = [numpy_helper.from_array(weights(n, (300, 500)), f"w{n}") for n in range(40)]
    bucket.put("old/m.onnx", data := model_of(*tensors).SerializeToString())
    monkeypatch.setattr(storing, "MODEST_BYTES", 0 if is_split else len(data))
    monkeypatch.setattr(tasks, "_SMALLEST_PART", len(data) // 2)
    monkeypatch.setattr(_Pinned, "_LARGEST_WINDOW", _Pinned._FIRST_WINDOW)
    with Proxy(bucket.endpoint) as proxy:
        options = bucket.through(proxy.endpoint).options
        assert migrate(f"{bucket.url}/old", store, compact=True, source_options=options).ok
    ranges = [each.headers["Range"] for each in proxy.requests if "Range" in each.headers]
    sizes = [1 + int(last) - int(first) for first, last in (r[6:].split("-") for r in ranges)]
    # Each tensor's header is a stretch of the skeleton, and must not cost a request of its own.
    assert sum(size < 100 for size in sizes) < 5
    assert is_split or sum(sizes) < 1.01 * len(data)
    assert restore(store, target).ok
    assert tree(target) == {"m.onnx": data}


def test_a_store_inside_its_source_is_refused_however_it_is_spelled(make_bucket, capsys):
    bucket = make_bucket("moto")
    bucket.put("old/README.md", b"text")
    sides = [f"--{side}-option=endpoint_url={bucket.endpoint}" for side in ("source", "store")]
    inside = f"s3a://{bucket.name}/old/models.zarr"
    assert (
        execute(["migrate", f"{bucket.url}/old/", inside, *sides, "--store-option=anon=false"]) == 2
    )
    assert "overlaps" in capsys.readouterr().err
    assert bucket.names() == ["old/README.md"]


def test_any_other_fsspec_file_system_works(source):
    top = f"memory://{secrets.token_hex(4)}"
    assert statuses(migrate(source, f"{top}/models.zarr")) == DONE
    assert statuses(restore(f"{top}/models.zarr", f"{top}/back")) == DONE
    assert statuses(verify(f"{top}/models.zarr", source=f"{top}/back")) == DONE
    memory = fsspec.filesystem("memory")
    assert {name: memory.cat_file(f"{top}/back/{name}") for name in tree(source)} == tree(source)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_web_server_is_a_source_for_the_files_that_are_named(
    source, store, target, tmp_path, ranges, capsys
):
    names = put(tmp_path / "names.txt", "\n".join([*MODELS, "absent.onnx"]).encode())
    with Site({f"old/{name}": data for name, data in tree(source).items()}, ranges=ranges) as site:
        old = f"{site.endpoint}/old"
        assert execute(["migrate", f"{old}/", str(store)]) == 2
        assert "--files-from" in capsys.readouterr().err
        assert statuses(migrate(old, store, files_from=names)) == DONE | {"absent.onnx": "failed"}
        put(names, "\n".join(MODELS).encode())
        assert statuses(migrate(old, store, files_from=names)) == UNCHANGED
        assert statuses(verify(store, source=old, files_from=names)) == DONE
        model = tensorferry.open_model(f"{old}/ext/m.onnx")
        np.testing.assert_array_equal(model.tensors["w"].read(), weights(0))
    restore(store, target)
    assert tree(target) == tree(source)


def test_a_hub_repository_is_a_source(source, store, target):
    files = tree(source)
    with Hub(files) as hub:
        options = {"source_options": {"endpoint": hub.endpoint, "token": Hub.TOKEN}}
        assert statuses(migrate("hf://owner/name", store, **options)) == DONE
        files = files | {"README.md": b"# New\n"}
        hub.push(files)
        again = migrate("hf://owner/name@main", store, **options)
        assert statuses(again) == UNCHANGED | {"README.md": "done"}
        assert statuses(verify(store, source="hf://owner/name", **options)) == DONE
    restore(store, target)
    assert tree(target) == files
    assert not [name for name, data in tree(store).items() if Hub.TOKEN.encode() in data]
