"""What Windows, macOS and conda do differently, on the real thing where it can run and else on a substitute."""

import contextlib
import errno
import mmap
import os
import socket
import sqlite3
import sys
import threading
import types
from multiprocessing import connection

import pytest
from harness import wait_until

from nbsafe.base.reductions import Refusal
from nbsafe.handles import descriptors, maps, sqlite
from nbsafe.transport import segments
from nbsafe.workers import channel, memory
from nbsafe.workers.line import Line, Message

pytestmark = pytest.mark.core
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
WINDOWS = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


@LINUX
def test_without_room_for_a_copy_arrays_are_read_only_and_a_write_is_explained(spawn):
    spawn.run("""
        import psutil, resource
        # A worker that replaced this one would have no limit.
        %config NbSafe.max_worker_deaths = 0
        %nbsafe stop
        (pid,) = load(Each(lambda i: os.getpid(), 1), 1)
        resource.prlimit(pid, resource.RLIMIT_DATA, (psutil.Process(pid).memory_info().data + (64 << 20),) * 2)
        array = np.arange(16 << 20); tensor = torch.arange(9)
    """)
    assert "Warning" not in spawn.run("assert load(lambda i: array[i] + int(tensor[i]), 1) == [0, 2, 4, 6]")
    assert "paging file" in spawn.execute("load(lambda i: array.fill(0), 1)").text
    assert "paging file" in spawn.fails("load(lambda i: (array[i], tensor.zero_()), 1)")
    spawn.run("%nbsafe stop")
    assert spawn.value("load(lambda i: array.fill(0), 1)") == [None] * 4


@LINUX
def test_a_mapping_that_fails_is_named(spawn):
    spawn.run("""
        import psutil, resource
        %nbsafe stop
        (pid,) = load(Each(lambda i: os.getpid(), 1), 1)
        resource.prlimit(pid, resource.RLIMIT_AS, (psutil.Process(pid).memory_info().vms + (32 << 20),) * 2)
        array = np.ones(16 << 20)
    """)
    error = spawn.fails("load(lambda i: array[i], 1)")
    assert "could not be mapped" in error
    assert "exit()" not in error


@WINDOWS
def test_windows_tells_how_much_it_will_promise():
    assert 0 < memory._free_commit() < sys.maxsize


def test_the_budget_goes_by_measured_workers_and_counts_those_that_are_starting(monkeypatch):
    sizes = {1: 1 << 30, 2: 10 << 20}
    monkeypatch.setattr(memory, "available", lambda: 9 << 30)
    monkeypatch.setattr(memory, "_free_commit", lambda: sys.maxsize)
    monkeypatch.setattr(memory, "used_by", sizes.get)
    assert [memory.room_for_workers(), memory.room_for_workers([1]), memory.room_for_workers([1], [2])] == [8, 3, 2]


def test_messages_of_any_size_cross_a_line_that_nobody_reads_yet():
    near, far = connection.Pipe()
    line, large = Line(near), bytes(1 << 20)
    for number in range(3):
        line.send(Message((number, large)))
    with far:
        channel.send(far, "hello")
        for _ in range(3):
            assert far.poll(10)
            channel.send(far, channel.receive(far))
    assert wait_until(lambda: len(line.answers) == 4, 10)
    assert list(line.answers) == ["hello", *((number, large) for number in range(3))]
    line.close()


def test_a_busy_worker_with_a_long_answer_holds_nothing_up(spawn, module):
    spawn.run("%nbsafe stop", "os.environ['LONG'] = 'x' * 20_000", "warm = load(abs, 1)")
    source = (
        "import os, time\nfor n in range(3000): os.environ.get(f'VARIABLE_{n}')\ntime.sleep(0.3)\ndef item(i): return i"
    )
    for _ in range(3):
        module(spawn, source, installed=True)
        spawn.run("loader = DataLoader(Each(lib.item), None, num_workers=1)")
    assert spawn.value("list(loader), len(os.environ.pop('LONG'))") == ([0, 1, 2, 3], 20_000)


@WINDOWS
def test_a_folder_of_dlls_reaches_workers(spawn):
    spawn.run("""
        import ctypes, glob, shutil
        os.mkdir("dlls")
        shutil.copy(glob.glob(os.path.join(sys.base_prefix, "vcruntime140.dll"))[0], "dlls/slides.dll")
        with os.add_dll_directory(os.path.abspath("dlls")): ctypes.CDLL("slides.dll")
        assert load(lambda i: bool(ctypes.CDLL("slides.dll")), 1) == [True] * 4
        %nbsafe stop
    """)


@WINDOWS
def test_a_segment_is_opened_as_a_private_copy_or_read_only():
    segment = segments.Segment(1 << 20)
    segment.fill([], 0, b"abc")
    own, read = (segments._open_view(segment._name, 3, access) for access in (mmap.ACCESS_COPY, mmap.ACCESS_READ))
    own[:1] = b"A"
    assert (bytes(own), bytes(read), read.readonly) == (b"Abc", b"abc", True)


def test_a_batch_on_a_device_whose_storage_cannot_be_sent(new_kernel):
    pytest.importorskip("torch._C._acc")
    error = (
        new_kernel(template=False)
        .prepare()
        .fails("""
        def on_a_device(i):
            torch.utils.backend_registration._setup_privateuseone_for_python_backend()
            return {"image": torch._C._acc.create_empty_tensor((2,), torch.float32)}
        load(Each(on_a_device, 1), 1)
    """)
    )
    assert "['image']" in error and "tensor.cpu()" in error


def test_the_budget_knows_a_cuda_build_before_torch_has_run(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "available", lambda: 12 << 30)
    monkeypatch.setattr(memory, "_free_commit", lambda: 9 << 30)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(__path__=[tmp_path]))
    assert memory.room_for_workers() == 8
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/torch_cuda.dll").touch()
    assert memory.room_for_workers() == 2


@WINDOWS
def test_a_cuda_tensor_in_a_batch_is_named(spawn):
    spawn.run("class OnTheGpu(torch.Tensor): is_cuda = True")
    error = spawn.fails("load(lambda i: {'x': torch.ones(1).as_subclass(OnTheGpu)})")
    assert "['x']" in error
    assert "tensor.cpu()" in error


def test_a_high_descriptor_is_seen(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        os.dup2(file.fileno(), 900)
    try:
        assert (900, os.path.normcase(os.path.realpath(tmp_path / "file"))) in descriptors.open_files()
    finally:
        os.close(900)


def test_a_database_on_a_path_that_begins_with_two_separators(tmp_path):
    path = str(tmp_path / "50% #1 笔记.db")
    with contextlib.closing(sqlite3.connect(path)) as writer:
        writer.execute("create table rows as select 7")
    doubled = "\\\\?\\" + path if sys.platform == "win32" else "/" + path
    with contextlib.closing(sqlite3.connect(sqlite._read_only_uri(doubled), uri=True)) as reader:
        assert reader.execute("select * from rows").fetchall() == [(7,)]
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            reader.execute("delete from rows")


@POSIX
def test_a_mappings_file_is_found_without_proc_maps(tmp_path, monkeypatch):
    monkeypatch.delattr(maps, "_linux_mapping")
    for name in ("old", "new"):
        (tmp_path / name).write_text(name)
    with open(tmp_path / "old") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    function, arguments = maps._plan_mapping(mapping).reduce()
    assert (function, function(*arguments)[:]) == (maps._map_file, b"old")
    os.replace(tmp_path / "new", tmp_path / "old")
    with pytest.raises(Refusal, match="replaced"):
        maps._plan_mapping(mapping)


@POSIX
def test_many_descriptors_pass_a_socket_that_fails_when_it_is_full(monkeypatch):
    send, tries = socket.send_fds, []

    def as_on_macos(*arguments):
        tries.append(len(arguments[2]))
        if len(tries) % 3:
            raise OSError(errno.EMSGSIZE, "Message too long")
        return send(*arguments)

    monkeypatch.setattr(socket, "send_fds", as_on_macos)
    near, far = connection.Pipe()
    with near, far, open(os.devnull) as file:
        threading.Thread(target=channel.send, args=(near, "job", [file.fileno()] * 150), daemon=True).start()
        assert far.poll(10)
        assert (channel.receive(far), len(channel.received)) == ("job", 150)
    while channel.received:
        os.close(channel.received.pop())


@LINUX
def test_a_segment_stays_off_the_disk_without_pythons_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(segments.anonymous_file(), "rb") as file:
        assert descriptors.path_of(file.fileno()).startswith("/memfd:")


@pytest.mark.skipif(sys.platform == "win32", reason="it is the way of macOS")
def test_a_file_that_is_mapped_without_a_flush(tmp_path):
    (path := tmp_path / "segment").write_bytes(b"abc")
    with path.open("r+b") as file:
        accesses = mmap.ACCESS_WRITE, mmap.ACCESS_COPY, mmap.ACCESS_READ
        shared, own, read = (segments.map_without_flush(file.fileno(), 3, access) for access in accesses)
    shared[:1], own[2:] = b"A", b"C"
    assert (path.read_bytes(), own[:], read[:]) == (b"Abc", b"AbC", b"Abc")
    with pytest.raises(OSError, match="Bad file descriptor"):
        segments.map_without_flush(-5, 3, mmap.ACCESS_READ)


def test_an_interrupt_does_nothing_to_a_worker_that_waits(spawn):
    shown = spawn.run("""
        from nbsafe.workers import pokes
        batches = iter(DataLoader(Each(lambda i: os.getpid(), 6), None, num_workers=1))
        pid = next(batches)
        time.sleep(0.5); pokes.interrupt(pid); time.sleep(0.5)
        assert list(batches) == [pid] * 5
    """)
    assert "Interrupted" not in shown
