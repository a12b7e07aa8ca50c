"""Drive a real ipykernel."""

import ast
import contextlib
import multiprocessing
import os
import queue
import re
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass, field

import psutil
from jupyter_client.manager import KernelManager

# A loader has the same warm workers under forkserver as under spawn, so that method has a lane of its own.
_WANTED = os.environ.get("NBSAFE_METHODS", "spawn fork").split()
METHODS = [name for name in _WANTED if name in multiprocessing.get_all_start_methods()]
# Spawned workers take the route of Windows and macOS, unless this asks for the one of Linux.
USES_TEMPLATE = os.environ.get("NBSAFE_TEMPLATE") == "1"
DEADLINE = 180 if sys.platform == "win32" else 90
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

# Every pipe and socket pair holds 8 KB, the least that Windows or macOS gives. Linux doubles a socket's number.
SMALL_PIPES = """
import fcntl, socket
from multiprocessing import connection
def small_pipe(duplex=True, stock=connection.Pipe):
    for end in (ends := stock(duplex)):
        if duplex:
            with socket.fromfd(end.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as twin:
                twin.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
                twin.setblocking(True)
        else:
            fcntl.fcntl(end.fileno(), fcntl.F_SETPIPE_SZ, 8192)
    return ends
connection.Pipe = small_pipe
"""
IMPORTS = """
import os, sys, time
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset, get_worker_info
import nbsafe
"""
HELPERS = '''
class Each(Dataset):
    """A dataset whose sample i is `function(i)`."""
    def __init__(self, function, length=4): self.function, self.length = function, length
    def __len__(self): return self.length
    def __getitem__(self, i): return self.function(i)

def _unchanged(sample): return sample

def load(dataset, workers=2, **options):
    dataset = Each(dataset) if callable(dataset) else dataset
    return list(DataLoader(dataset, num_workers=workers, **{"batch_size": None, "collate_fn": _unchanged, **options}))

def _values(obj, depth=8):
    """Plain data that is equal for equal objects. A `repr` rounds numbers, and leaves out the middle of an array."""
    if isinstance(obj, torch.Tensor) and obj.layout == torch.strided and not (obj.is_nested or obj.is_meta):
        obj = obj.tolist()
    elif isinstance(obj, (np.ndarray, np.generic)):
        obj = obj.tolist()
    elif type(obj).__module__.startswith("pandas") and hasattr(obj, "to_dict"):
        obj = obj.to_dict()
    if not depth or isinstance(obj, (str, bytes, int, float, complex)) or callable(obj):
        return repr(obj)
    if isinstance(obj, dict):
        return [_values(pair, depth - 1) for pair in obj.items()]
    if isinstance(obj, (list, tuple)):
        return [_values(item, depth - 1) for item in obj]
    return _values({name: value for name, value in getattr(obj, "__dict__", {}).items() if name[0] != "_"}, depth - 1)

def agree(dataset, **options):
    """The samples from workers, having made sure that they are those from none."""
    with_workers, without = load(dataset, **options), load(dataset, 0, **options)
    assert repr(with_workers) == repr(without), f"{with_workers} with workers, {without} without"
    assert _values(with_workers) == _values(without), "the samples only look alike"
    return with_workers
'''


@dataclass
class Result:
    error: str = ""
    text: str = ""
    html: list = field(default_factory=list)
    value: str = ""


class Kernel:
    def __init__(
        self, folder, method="spawn", *, extension=True, environment=None, launcher=(), template=USES_TEMPLATE
    ):
        self.is_like_macos = method != "fork" and not template
        self.folder, self.method, self.is_stopped = folder, method, False
        self.manager = KernelManager(ip="127.0.0.1")
        start = ["-m", "ipykernel_launcher", "--HistoryManager.hist_file=:memory:", "-f", "{connection_file}"]
        start.append(f"--NbSafe.fork_warm_workers={not self.is_like_macos}")
        self.manager.kernel_spec.argv = [*launcher, sys.executable, *start]
        self.manager.start_kernel(
            cwd=str(folder), env=os.environ | (environment or {}), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(DEADLINE)
        self.process = psutil.Process(self.value("__import__('os').getpid()"))
        self._inborn = self.process.children(recursive=True)
        self.silently("__import__('warnings').filterwarnings('ignore', 'This DataLoader will create')")
        if method:
            self.silently(f"__import__('multiprocessing').set_start_method({method!r}, force=True)")
        if self.is_like_macos and sys.platform != "win32":
            self.silently(
                "(lambda r: r.setrlimit(r.RLIMIT_NOFILE, (256, r.getrlimit(r.RLIMIT_NOFILE)[1])))(__import__('resource'))"
            )
        if self.is_like_macos and sys.platform == "linux":
            self.silently(f"exec({SMALL_PIPES!r}, {{'__name__': 'multiprocessing.connection'}})")
        if extension:
            self.silently("%load_ext nbsafe")

    def send(self, source, *, history=True, can_type=False, cell_id=None, deleted=()):
        """Ask for a cell to be run. JupyterLab sends its id, and those of the cells deleted since its last request."""
        assert not self.is_stopped, "the kernel hung in an earlier test"
        content = {"code": textwrap.dedent(source).strip("\n"), "silent": False, "user_expressions": {}}
        content |= {"store_history": history, "stop_on_error": False, "allow_stdin": can_type}
        metadata = {"cellId": cell_id, "deletedCells": list(deleted)} if cell_id else {}
        self.client.shell_channel.send(
            message := self.client.session.msg("execute_request", content, metadata=metadata)
        )
        return message["header"]["msg_id"]

    def collect(self, request, *, on_text=None, seconds=DEADLINE, allows_a_fault=False):
        result, deadline = Result(), time.monotonic() + seconds
        while True:
            if time.monotonic() > deadline:
                self.stop()
                raise AssertionError(f"the cell hung, after showing: {result.text}")
            try:
                message = self.client.get_iopub_msg(timeout=1)
            except queue.Empty:
                assert self.manager.is_alive(), "the kernel died"
                continue
            content = message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if content.get("execution_state") == "idle":
                break
            data = content.get("data", {})
            shown = content.get("text", "") + "\n".join(content.get("traceback", ()))
            shown += data["text/plain"] + "\n" if data.get("text/plain") else ""
            result.text += _COLOURS.sub("", shown)
            result.html += [data["text/html"]] if "text/html" in data else []
            if message["msg_type"] == "execute_result":
                result.value = data["text/plain"]
            if on_text:
                on_text(shown)
        while (reply := self.client.get_shell_msg(timeout=seconds))["parent_header"]["msg_id"] != request:
            pass
        if reply["content"]["status"] != "ok":
            result.error = f"{reply['content']['ename']}: {reply['content']['evalue']}"
        assert allows_a_fault or "after a fault of its own" not in result.text, result.text
        return result

    def execute(self, source, *, types=(), cell_id=None, deleted=(), **options):
        """`types` are the answers to the cell's prompts. KeyboardInterrupt among them presses the stop button."""
        request = self.send(source, can_type=bool(types), cell_id=cell_id, deleted=deleted)
        for line in types:
            self.client.get_stdin_msg(timeout=DEADLINE)
            if line is KeyboardInterrupt:
                self.manager.interrupt_kernel()
            else:
                self.client.input(line)
        return self.collect(request, **options)

    def run(self, *sources, **options):
        """Run cells, which `# %%` lines also separate. None may fail. Returns what they showed."""
        shown = ""
        for cell in (cell for source in sources for cell in re.split(r"(?m)^# %%\n", textwrap.dedent(source))):
            result = self.execute(cell, **options)
            assert not result.error, f"{result.error}\n{result.text}"
            shown += result.text
        return shown

    def fails(self, source, **options):
        """The exception's name and message."""
        result = self.execute(source, **options)
        assert result.error, f"the cell did not fail, and showed: {result.text}"
        return result.error

    def silently(self, source):
        """Without taking a cell number."""
        result = self.collect(self.send(source, history=False))
        assert not result.error, f"{result.error}\n{result.text}"
        return result

    def value(self, expression):
        printed = self.silently(f"print('<value>', ascii(({expression})), '</value>')").text
        return ast.literal_eval(re.search(r"<value> (.*) </value>", printed, re.DOTALL)[1])

    def interrupt_on(self, word, after=0.0):
        """For `on_text`: press the stop button when the cell shows this word."""

        presses = []

        def watch(shown):
            if shown.startswith(word) and not presses:
                presses.append(word)
                time.sleep(after)
                self.manager.interrupt_kernel()
            # Python drops a press that lands in this finalizer of torch's, with or without nbsafe.
            elif presses and "StorageWeakRef.__del__" in shown:
                self.manager.interrupt_kernel()

        return watch

    def begin_notebook(self, folder):
        """An empty namespace and record of cells, in another folder. Importing torch again would take seconds."""
        self.folder = folder
        self.silently(f"""
            get_ipython().reset(new_session=True)
            def forget():
                import gc, os, re, sys
                from nbsafe.base import origins, reporting, settings
                sys.path[:] = [entry for entry in sys.path if not entry.startswith(origins.notebook.folder)]
                for name in origins.notebook.sidecar_modules:
                    sys.modules.pop(name, None)
                # What an earlier test did to its own libraries would otherwise go to every later test's workers.
                for name in [name for name in sys.modules if re.match(r"lib\\d+_\\d+$|twice_", name)]:
                    del sys.modules[name]
                    sys.modules["nbsafe.state.witness"].witness.snapshots.pop(name, None)
                    getattr(getattr(sys.modules.get("nbsafe.workers.pool"), "pool", None), "_modules", {{}}).pop(name, None)
                sys.modules["nbsafe.sidecar.registry"].sidecars.clear()
                os.chdir({str(folder)!r})
                origins.notebook.reset(get_ipython().user_ns, is_kernel=True, folder=os.getcwd())
                sys.modules["nbsafe.sidecar.members"].files.clear()
                for name, value in vars(settings.Settings(fork_warm_workers={not self.is_like_macos})).items():
                    get_ipython().run_line_magic("config", f"NbSafe.{{name}} = {{value!r}}")
                reporting.reporter.forget()
                # An earlier test's loader may outlive it, as garbage or in a library's hands.
                for module, name in (("waiting", "_recent"), ("waiting", "_built"), ("warming", "_loaders")):
                    getattr(sys.modules.get(f"nbsafe.loader.{{module}}"), name, []).clear()
                sys.last_traceback = sys.last_value = sys.last_exc = None
            forget()
            del forget
        """)
        self.prepare()

    def prepare(self):
        self.silently(IMPORTS)
        self.silently(HELPERS)
        if self.is_like_macos:
            # It is the platform's default there. As a plain call it would count as a setting of the notebook's.
            self.silently("__import__('torch').multiprocessing.set_sharing_strategy('file_system')")
        return self

    def children(self):
        return [child for child in self.process.children(recursive=True) if child not in self._inborn and runs(child)]

    def workers(self):
        return [child for child in self._warm() if child not in self.templates()]

    def templates(self):
        """A fork has its template's command line, and is told from it by its parent."""
        return [c for c in self._warm() if '"is_template": true' in _command(c)[-1] and c in self.process.children()]

    def _warm(self):
        return [child for child in self.children() if "nbsafe.workers.child.serve" in " ".join(_command(child))]

    def stop(self):
        """Kill the kernel alone, as a crash would. Returns its processes that outlive it."""
        if self.is_stopped:
            return []
        self.is_stopped, children = True, []
        with contextlib.suppress(psutil.Error):
            children = self.children()
            self.process.kill()
        self.client.stop_channels()
        wait_until(lambda: not any(map(runs, children)), 20)
        left = [(child.pid, _command(child)) for child in children if runs(child)]
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        self.manager.shutdown_kernel(now=True)
        return left


def _command(process):
    try:
        return process.cmdline() or [""]
    except psutil.Error:
        return [""]


def runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def wait_until(condition, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def python(*arguments, folder=None, timeout=DEADLINE, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
