import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import NotFoundException, Sandbox, SandboxException, Volume, VolumeException


@pytest.fixture
def volume(gateway):
    volume = Volume.create("My-data")
    yield volume
    for sandbox in gateway.call("GET", "/sandboxes"):
        gateway.api.delete(f"/sandboxes/{sandbox['id']}")
    assert Volume.destroy(volume.volume_id) and not Volume.destroy(volume.volume_id)


def test_its_files_need_no_sandbox(volume):
    assert [it.name for it in Volume.list()] == [Volume.get_info(volume.volume_id).name]
    assert volume.list("/") == [] and not volume.exists("/a")
    with pytest.raises(NotFoundException):
        volume.make_dir("/a/b")
    assert volume.make_dir("/a/b", force=True, mode=0o700).mode == 0o700
    data = bytes(range(256)) * 20_000
    stat = volume.write_file("/a/b/é.bin", io.BytesIO(data), uid=5, mode=0o600)
    assert (stat.name, stat.size, stat.uid, stat.gid) == ("é.bin", len(data), 5, 1000)
    assert Volume.connect(volume.volume_id).read_file("a/b/é.bin", "bytes") == data
    with pytest.raises(VolumeException, match="409"):
        volume.write_file("/a/b/é.bin", "")
    assert volume.write_file("/a/b/é.bin", "", force=True).mode == 0o600
    assert volume.read_file("/a/b/é.bin") == ""
    assert volume.update_metadata("/a", gid=7).gid == volume.get_info("/a").gid == 7
    assert [it.path for it in volume.list("/", depth=2)] == ["/a", "/a/b"]
    volume.remove("/a")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: volume.write_file(f"/many/{n}", str(n)), range(16)))
    assert len(volume.list("/", depth=9)) == 17


def test_an_upload_that_is_cut_off_changes_nothing(volume):
    class Broken(io.RawIOBase):
        pieces = 40

        def read(self, _):
            self.pieces -= 1
            return bytes(65536 // min(self.pieces, 1))

    volume.write_file("/file", "old")
    with pytest.raises(Exception):  # noqa: B017
        volume.write_file("/file", Broken(), force=True)
    assert volume.read_file("/file") == "old"


def test_one_sandbox_at_a_time_mounts_it(volume):
    volume.write_file("/notes/a", "from outside\n")
    box = Sandbox.create(volume_mounts={"/mnt/data": volume})
    box.commands.run("cd /mnt/data; echo from inside | tee -a notes/a >b")
    assert volume.read_file("/notes/a") == "from outside\nfrom inside\n"
    assert box.get_info().volume_mounts == [{"name": "My-data", "path": "/mnt/data"}]
    with pytest.raises(SandboxException, match=f"409.*{box.sandbox_id}"):
        Sandbox.create(volume_mounts={"/data": "My-data"})
    for word in ["one", "two"]:
        box.connect().files.write("/mnt/data/word", word)
        box.pause()
        assert [volume.read_file("/word"), volume.read_file("/word")] == [word, word]
    box.kill()
    assert Sandbox.create(volume_mounts={"/data": volume}).files.read("/data/b") == "from inside\n"
