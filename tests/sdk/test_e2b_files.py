import gzip
import io
import os

import httpx
import pytest
from e2b import FileNotFoundException, FileType, InvalidArgumentException, Sandbox

from gateway import URL, until


@pytest.mark.smoke
def test_every_kind_of_upload_comes_back_the_same(box):
    data = os.urandom(300_000) + b"\r\n--"
    for content, options in [
        (data, {}),
        (data, {"gzip": True}),
        (io.BytesIO(data), {}),
        (iter([data[:7], data[7:]]), {}),
    ]:
        box.files.remove("new")
        written = box.files.write("new/folder/data", content, **options)
        assert (written.name, written.path) == ("data", "/home/user/new/folder/data")
        assert box.files.read("~/new/folder/data", "bytes") == data
    assert b"".join(box.files.read(written.path, "stream")) == data
    assert box.commands.run("stat -c %U new new/folder/data").stdout == "user\nuser\n"


def test_odd_names_and_empty_files_are_kept(box):
    files = {f"/tmp/odd/{name}": name[1:] for name in ("e", 'a "b" c', "é;%20&.txt", "x\\y")}
    written = box.files.write_files([{"path": path, "data": data} for path, data in files.items()])
    assert [file.path for file in written] == list(files)
    assert {entry.path: box.files.read(entry.path) for entry in box.files.list("/tmp/odd")} == files


def test_entries_are_described_listed_moved_and_removed(box):
    assert box.files.make_dir("a/b") and not box.files.make_dir("a")
    box.files.write("a/b/file", "four")
    box.commands.run("chmod 640 a/b/file; ln -s b a/link; ln -s nowhere a/broken")
    info = box.files.get_info("a/b/file")
    assert (info.type, info.size, info.mode) == (FileType.FILE, 4, 0o640)
    assert (info.permissions, info.owner, info.group) == ("-rw-r-----", "user", "user")
    assert info.modified_time >= box.get_info().started_at.replace(microsecond=0)
    link = box.files.get_info("a/link")
    assert (link.type, link.symlink_target_type) == (FileType.SYMLINK, FileType.DIR)
    assert link.symlink_target == "/home/user/a/b"
    assert [entry.name for entry in box.files.list("a")] == ["b", "broken", "link"]
    assert [entry.name for entry in box.files.list("a", 9)] == ["b", "file", "broken", "link"]

    assert box.files.rename("a/b/file", "c/moved").path == "/home/user/c/moved"
    box.files.write("a/b/kept", "")
    box.files.remove("a/link")
    assert box.files.exists("a/b/kept")
    box.files.remove("a")
    assert not box.files.exists("a") and box.files.read("c/moved") == "four"
    assert box.files.write("mine", "", user="root").path == "/root/mine"


@pytest.mark.linux("extended attributes")
def test_a_file_keeps_its_metadata(box):
    written = box.files.write("file", "four", metadata={"Origin": "a test"})
    assert box.files.get_info("file").metadata == written.metadata == {"origin": "a test"}


def test_bad_paths_are_named_and_lose_nothing(box):
    box.files.write("file", "kept")
    files = box.files
    for call in (files.read, files.list, files.get_info, files.watch_dir):
        with pytest.raises(FileNotFoundException, match="nowhere"):
            call("nowhere")
    with pytest.raises(FileNotFoundException):
        files.rename("nowhere", "file")
    for call, path in [
        (files.read, "/tmp"),
        (files.list, "file"),
        (files.make_dir, "file"),
        (files.watch_dir, "file"),
        (files.remove, ""),
        (files.remove, "/tmp/.."),
        (lambda path: files.write(path, "", metadata={"big": "x" * 4000}), "file"),
    ]:
        with pytest.raises(InvalidArgumentException):
            call(path)
    for headers, body in [
        ({"Content-Encoding": "gzip"}, gzip.compress(b"new" * 1000)[:-4]),
        (
            {"Content-Type": "multipart/form-data; boundary=b"},
            b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nnew',
        ),
    ]:
        assert httpx.post(box.upload_url("file"), headers=headers, content=body).status_code == 400
    assert files.read("file") == "kept"


def test_a_signed_url_opens_one_file_for_one_use(box):
    other = Sandbox.create()
    other.files.write("a b", "the other's")
    assert httpx.post(box.upload_url("a b"), files={"file": b"sent"}).status_code == 200
    url = box.download_url("a b", use_signature_expiration=3600)
    assert url.startswith(f"{URL}/files?") and httpx.get(url).text == "sent"
    assert httpx.get(other.download_url("a b", user="user")).text == "the other's"
    for refused in (
        httpx.post(url, content=b"overwritten"),
        httpx.get(url.replace("a%20b", ".bashrc")),
        httpx.get(url + "&path=.bashrc"),
        httpx.get(url + "&username=root"),
        httpx.get(url + "0"),
        httpx.get(box.download_url("a b", use_signature_expiration=-10)),
    ):
        assert (refused.status_code, refused.json()["code"]) == (401, 401)


@pytest.mark.smoke
def test_a_watch_sees_changes_in_new_folders_and_after_a_pause(box):
    box.files.make_dir("w")
    flat, deep = (
        box.files.watch_dir("w"),
        box.files.watch_dir("w", recursive=True, include_entry=True),
    )
    box.files.write("w/file", "1")
    box.pause()
    box.connect()
    box.files.write("w/file", "22")
    box.commands.run("cd w; chmod 600 file; mv file moved; rm moved; mkdir -p a/b; touch a/b/c")

    def gather(watch, last):
        events = []
        until(lambda: events.extend(watch.get_new_events()) or last in [e.name for e in events])
        watch.stop()
        return events

    assert [f"{event.type.value} {event.name}" for event in gather(flat, "a")] == [
        *("create file", "write file", "write file", "chmod file", "rename file"),
        *("create moved", "remove moved", "create a"),
    ]
    assert gather(deep, "a/b/c")[-1].entry.path == "/home/user/w/a/b/c"
