"""The first process of every built-in runtime. It starts commands, adopts their orphans, holds
them to their limits, and ends them all when the worker hangs up.

It runs as a script with only the standard library, and imports little, so that it starts fast.
Requests come from the worker as marshal data, which is safe in that direction. Answers are three
integers each, since the worker trusts nothing from inside.
"""

import ctypes
import errno
import marshal
import os
import resource
import select
import stat
import struct
import sys
import time
import warnings  # noqa: F401 (os.execvpe imports it, and by then the files may have changed)

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    import socket
    from collections.abc import Callable, Collection, Iterator
    from typing import Any, NoReturn
else:  # Their wrappers import enum and much else, which would double the time to start.
    import _signal as signal
    import _socket as socket

REQUEST = struct.Struct("<I")  # The length of what follows.
ANSWER = struct.Struct("<IIi")  # The request's number, a kind, and a value.
DONE, EXITED = 0, 1
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_CHILD_SUBREAPER = 4, 22, 36
_CLONE_NEWUSER = 0x10000000
# By machine, seccomp's number for it, and those of the calls that change a file's owner.
_CHOWN = {"x86_64": (0xC000003E, [92, 93, 94, 260]), "aarch64": (0xC00000B7, [54, 55])}
_CHECK_S, _DISK_CHECK_S = 0.1, 0.5
_KILL_S, _LISTEN_S = 5.0, 3.0
_EVERY_USE = os.R_OK | os.W_OK | os.X_OK
_PAGE = resource.getpagesize()


class SandboxInit:
    """Serves the worker's requests. A request NAME is carried out by the method `do_NAME`."""

    def __init__(self, channel: "socket.socket") -> None:
        self.channel = channel
        self.limits: dict[str, int] = {}
        self.workdir = b"/"
        self.confined = self.reclaimed = False
        self.folders: list[str] = []  # Those that count towards the disk limit.
        self.running: dict[int, tuple[int, int]] = {}  # By pid: the request, and its stderr.
        self.sessions: dict[int, int] = {}  # By request.
        self.marked: set[tuple[int, int]] = set()
        self.spared = "none"
        self.user: tuple[int, int, list[int]] | None = None  # With its groups, if it is not ours.
        self.users: dict[str, tuple[int, int, list[int], str]] = {}
        self.is_posing = False
        self.disk_at_start = self.disk_used = 0
        self.check_at = self.disk_check_at = 0.0

    def serve(self) -> None:
        signals, signals_input = os.pipe()
        os.set_blocking(signals_input, False)
        signal.set_wakeup_fd(signals_input, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # As process 1, we then ignore it.
        poll = select.poll()
        poll.register(signals, select.POLLIN)
        poll.register(self.channel, select.POLLIN)
        while True:
            for ready, _ in poll.poll(_CHECK_S * 1000 if self.limits else None):
                if ready == signals:
                    os.read(signals, 4096)
                    self.reap()
                else:
                    (number, name, arguments), files = self.receive()
                    getattr(self, f"do_{name}")(number, *arguments, *files)
            if self.limits and time.monotonic() >= self.check_at:
                self.enforce_limits()
                self.check_at = time.monotonic() + _CHECK_S

    def receive(self) -> "tuple[Any, list[int]]":
        head, extras, _, _ = self.channel.recvmsg(REQUEST.size, socket.CMSG_SPACE(3 * 4))
        if not head:
            raise EOFError
        files = [file for _, _, data in extras for (file,) in struct.iter_unpack("i", data)]
        for file in files:
            os.set_inheritable(file, False)
        (size,) = REQUEST.unpack(head + self.receive_exactly(REQUEST.size - len(head)))
        return marshal.loads(self.receive_exactly(size)), files

    def receive_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self.channel.recv(size - len(data))):
                raise EOFError
            data += more
        return data

    def answer(self, number: int, kind: int = DONE, value: int = 0, file: int = -1) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", file))]
        self.channel.sendmsg([ANSWER.pack(number, kind, value)], rights if file >= 0 else [])

    # Requests.

    def do_configure(
        self,
        number: int,
        env: dict[str, str],
        limits: dict[str, int],
        confined: bool,
        writable: list[str],
        out: int,
    ) -> None:
        """The first request. It writes the path of the working folder to the pipe `out`."""
        os.environ.update(env)
        os.environ.setdefault(
            "PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        )
        if os.getcwd() == "/":  # An image that names no working folder.
            folder = "/workspace" if os.access("/", os.W_OK) else "/tmp/workspace"
            os.makedirs(folder, exist_ok=True)
            os.chdir(folder)
        here = os.environ["PWD"] = os.getcwd()
        self.limits, self.workdir, self.confined = limits, os.fsencode(here), confined
        self.folders = list({os.path.abspath(folder) for folder in writable})
        if "disk" in limits:
            self.disk_at_start = disk_usage(self.folders)
        os.write(out, self.workdir)
        os.close(out)
        self.answer(number)

    def do_run(
        self, number: int, command: list[bytes], env: dict[bytes, bytes], *files: int
    ) -> None:
        def execute() -> int:
            try:
                os.execvpe(command[0], command, {**os.environb, **env})
            except OSError as error:
                os.write(2, b"%s: %s\n" % (command[0][:200], str(error.strerror).encode()))
                return 127 if error.errno == errno.ENOENT else 126

        self.fork(number, files, execute, is_command=True)

    def do_read(self, number: int, path: bytes, limit: int, *files: int) -> None:
        def read() -> int:
            source = open_regular(self.resolve(path), os.O_RDONLY)
            if os.fstat(source).st_size > limit:
                return errno.EFBIG
            return copy(source, 1, limit)

        self.fork(number, files, read)

    def do_write(self, number: int, path: bytes, *files: int) -> None:
        def write() -> int:
            if self.reclaimed:
                attempt(self.make_room, os.path.abspath(path))
            folder, name = os.path.split(path)
            target = os.path.join(self.resolve(folder), name)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if os.path.lexists(target) and not stat.S_ISREG(os.lstat(target).st_mode):
                os.unlink(target)  # A link or a pipe is replaced, never followed.
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            return copy(0, open_regular(target, flags), sys.maxsize)

        self.fork(number, files, write)

    def do_socket(self, number: int) -> None:
        """Hand the worker a socket of the network in here."""
        made = socket.socket(socket.AF_INET, socket.SOCK_STREAM)
        self.answer(number, file=made.fileno())
        made.close()

    def do_become(self, number: int, name: str, keep_home: bool) -> None:
        """Choose the user of all later requests. Answers an error's number, or 0."""
        if (found := self.users.get(name) or look_up_user(name)) is None:
            return self.answer(number, value=errno.ENOENT)
        uid, gid, groups, home = self.users[name] = found  # The agent may edit /etc/passwd.
        if self.is_posing and uid != os.getuid():
            return self.answer(number, value=errno.EUSERS)
        self.user = None if self.is_posing else (uid, gid, groups)
        if uid and self.workdir == b"/workspace" and not attempt(os.listdir, self.workdir):
            attempt(os.lchown, self.workdir, uid, gid)  # It was made for want of another.
        if not keep_home:
            os.environ["HOME"] = home
        return self.answer(number)

    def do_pose_as(self, number: int, name: str, keep_home: bool) -> None:
        """Where there is only one user, give it this one's ids, for good."""
        self.is_posing = True
        try:
            if (found := look_up_user(name)) and found[0] != os.getuid():
                take_ids(*found[:2])
        except OSError as error:
            return self.answer(number, value=error.errno or errno.EPERM)
        let_installers_work()
        return self.do_become(number, name, keep_home)

    def do_spare(self, number: int, which: str) -> None:
        self.spared = which
        self.answer(number)

    def do_setenv(self, number: int, env: dict[str, str]) -> None:
        os.environ.update(env)
        self.answer(number)

    def do_enter(self, number: int, folder: bytes) -> None:
        """Change the working folder. Answers an error's number, or 0."""
        try:
            os.makedirs(folder, exist_ok=True)
            os.chdir(folder)
        except OSError as error:
            return self.answer(number, value=error.errno or errno.EIO)
        here = os.environ["PWD"] = os.getcwd()
        self.workdir = os.fsencode(here)
        if "disk" in self.limits and here not in self.folders:
            self.folders.append(here)
            self.disk_at_start = disk_usage(self.folders)
        return self.answer(number)

    def do_stop(self, number: int, request: int) -> None:
        if session := self.sessions.pop(request, None):
            kept = set() if session in self.running else self.left_running()
            self.kill(lambda process: session in (process.session, process.pid), session, kept)
        self.answer(number)

    def do_mark(self, number: int) -> None:
        self.marked = {(process.pid, process.started_at) for process in descendants()}
        if not _HAS_PROC:
            self.marked = {(pid, 0) for pid in self.sessions.values()}
        self.answer(number)

    def do_sweep(self, number: int) -> None:
        """End every process that was not there at the mark. Answers 1 if some will not go."""
        self.answer(number, value=not self.sweep(self.left_running()))

    def do_cpu_time(self, number: int) -> None:
        """Answers the milliseconds that all its processes have used, dead or alive."""
        ended = os.times()
        ticks = sum(process.ticks for process in descendants())
        seconds = ticks / os.sysconf("SC_CLK_TCK") + ended.children_user + ended.children_system
        self.answer(number, value=int(seconds * 1000) % (1 << 31))

    def do_reclaim(self, number: int) -> None:
        """Let writes clear obstacles. An agent must not escape its score by failing the grader."""
        self.reclaimed = True
        attempt(self.make_folder, self.workdir)
        self.answer(number)

    # Files.

    def is_inside(self, path: bytes) -> bool:
        return (path + b"/").startswith(self.workdir + b"/")

    def resolve(self, path: bytes) -> bytes:
        real = os.path.realpath(path)
        if self.confined and not self.is_inside(real):
            raise OSError(errno.EXDEV, "")
        return real

    def make_room(self, path: bytes) -> None:
        if path != self.workdir and (self.is_inside(path) or not self.confined):
            self.make_folder(os.path.dirname(path))
            if os.path.isdir(path) or not os.access(path, os.W_OK):
                set_aside(path)

    def make_folder(self, path: bytes) -> None:
        """Make `path` a folder that we can write in, whatever stands there."""
        if not os.path.isdir(path):
            self.make_folder(os.path.dirname(path))
        is_ours = self.is_inside(path)
        leads_out = is_ours and attempt(self.resolve, path) is None
        if os.path.isdir(path) and not leads_out:
            if not os.access(path, _EVERY_USE):
                attempt(os.chmod, path, os.stat(path).st_mode | stat.S_IRWXU)
            if os.access(path, _EVERY_USE) or not (is_ours and os.path.islink(path)):
                return
        self.make_folder(os.path.dirname(path))
        set_aside(path)
        os.mkdir(path)

    def enter_workdir(self) -> None:
        """By its path: a command may have removed the folder, or put another in its place."""
        if not os.path.lexists(self.workdir):
            attempt(os.mkdir, self.workdir, 0o700)
            if self.user:
                attempt(os.lchown, self.workdir, *self.user[:2])
        attempt(os.chdir, self.workdir)

    # Processes.

    def fork(
        self,
        number: int,
        files: tuple[int, ...],
        work: "Callable[[], int]",
        is_command: bool = False,
    ) -> None:
        def as_user() -> int:
            if is_command:
                self.restrict()
            if self.user:
                os.setgroups(self.user[2])
                os.setgid(self.user[1])
                os.setuid(self.user[0])
            return work()

        self.enter_workdir()
        try:
            pid = os.fork()
        except OSError as error:
            write_notice(files[2], f"cannot start a process: {error.strerror}")
            os.close(files[2])
            self.answer(number, EXITED, 126)
        else:
            if not pid:
                run_child(files, as_user)
            # An old command whose pid has come round again must not stand for this one.
            self.sessions = {old: leader for old, leader in self.sessions.items() if leader != pid}
            self.running[pid], self.sessions[number] = (number, files[2]), pid
        os.close(files[0])
        os.close(files[1])

    def restrict(self) -> None:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
            signal.signal(number, signal.SIG_DFL)
        wanted = {resource.RLIMIT_CORE: 0}
        if "disk" in self.limits:
            wanted[resource.RLIMIT_FSIZE] = self.limits["disk"]
        # Memory has no rlimit: sanitizers and some runtimes reserve terabytes that they never use.
        if "threads" in self.limits:
            wanted[resource.RLIMIT_NPROC] = self.limits["threads"]
        for kind, most in wanted.items():
            hard = resource.getrlimit(kind)[1]
            most = most if hard == resource.RLIM_INFINITY else min(most, hard)
            attempt(resource.setrlimit, kind, (most, most))
        attempt(lambda: os.write(os.open("/proc/self/oom_score_adj", os.O_WRONLY), b"1000"))

    def reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self.sessions = {} if _HAS_PROC else self.sessions
                return
            if not pid:
                return
            if pid in self.running:
                number, stderr = self.running.pop(pid)
                os.close(stderr)
                code = os.waitstatus_to_exitcode(status)
                attempt(self.answer, number, EXITED, code if code >= 0 else 128 - code)

    def left_running(self) -> set[int]:
        """The processes that may outlive the agent. Its own shell or program is never one."""
        deadline = time.monotonic() + _LISTEN_S
        while self.spared != "none":
            strays = [
                process
                for process in descendants()
                if process.pid not in self.running
                and (process.pid, process.started_at) not in self.marked
            ]
            kept = servers(strays) if self.spared == "servers" else {p.pid for p in strays}
            if len(kept) == len(strays) or time.monotonic() > deadline:
                return kept
            time.sleep(0.05)  # A server that has just been started does not listen yet.
        return set()

    def sweep(self, kept: "Collection[int]" = ()) -> bool:
        if not _HAS_PROC:
            for pid in self.sessions.values():
                if (pid, 0) not in self.marked:
                    attempt(os.killpg, pid, signal.SIGKILL)
        return self.kill(lambda one: (one.pid, one.started_at) not in self.marked, 0, kept)

    def kill(
        self, chosen: "Callable[[Descendant], bool]", group: int = 0, kept: "Collection[int]" = ()
    ) -> bool:
        """Kill these processes and their descendants, however fast they fork, except `kept`."""
        if group and not _HAS_PROC:
            attempt(os.killpg, group, signal.SIGKILL)
        deadline, quiet_rounds = time.monotonic() + _KILL_S, 0
        while quiet_rounds < 2:  # One look may miss a process as it passes to a new parent.
            if time.monotonic() > deadline:
                return False
            victims: set[int] = set()
            groups: set[int] = set()
            spared, safe = {0, 1, os.getpgrp()}, set(kept)
            for process in descendants():
                if process.parent in safe:
                    safe.add(process.pid)
                if process.pid not in safe and (process.parent in victims or chosen(process)):
                    victims.add(process.pid)
                    groups.add(process.group)
                else:
                    spared.add(process.group)
            for whole in groups - spared:  # All at once, which no fork can outrun.
                attempt(os.killpg, whole, signal.SIGKILL)
            for pid in victims:
                attempt(os.kill, pid, signal.SIGKILL)
            quiet_rounds = 0 if victims else quiet_rounds + 1
            if victims:
                time.sleep(0.001)
            self.reap()
        return True

    def enforce_limits(self) -> None:
        limits, processes = self.limits, list(descendants())
        if len(processes) > limits.get("processes", sys.maxsize):
            self.kill_all_for(f"over the limit of {limits['processes']:,} processes")
        elif sum(process.memory for process in processes) > limits.get("memory", sys.maxsize):
            shares = {process.pid: process.share_of_memory() for process in processes}
            if sum(shares.values()) > limits["memory"]:
                self.explain_kill(f"over the limit of {limits['memory']:,} bytes of memory")
                attempt(os.kill, max(shares, key=shares.__getitem__), signal.SIGKILL)
        if "disk" in limits and (began := time.monotonic()) >= self.disk_check_at:
            before, self.disk_used = self.disk_used, disk_usage(self.folders) - self.disk_at_start
            if self.disk_used > max(before, limits["disk"]):  # A command may still free space.
                self.kill_all_for(f"over the limit of {limits['disk']:,} bytes of disk")
                # What they wrote until they died must not count against the next command.
                self.disk_used = disk_usage(self.folders) - self.disk_at_start
            self.disk_check_at = began + max(_DISK_CHECK_S, 10 * (time.monotonic() - began))

    def kill_all_for(self, why: str) -> None:
        self.explain_kill(why)
        self.sweep()

    def explain_kill(self, why: str) -> None:
        for _, stderr in self.running.values():
            write_notice(stderr, f"killed: the sandbox is {why}")


_HAS_PROC = os.path.exists("/proc/self/stat")
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


class Descendant:
    """One process, as /proc describes it."""

    def __init__(self, pid: int) -> None:
        fields = read_file(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
        self.pid, self.started_at, self.memory = pid, int(fields[19]), int(fields[21]) * _PAGE
        self.parent, self.group, self.session = map(int, fields[1:4])
        self.ticks = sum(map(int, fields[11:15]))  # Of CPU, with those of its ended children.
        self.dead = fields[0] == b"Z" and fields[17] == b"1"

    def share_of_memory(self) -> int:
        """Slower than `memory`, but pages that processes share count once."""
        for line in read_file(f"/proc/{self.pid}/smaps_rollup").splitlines():
            if line.startswith(b"Pss:"):
                return int(line.split()[1]) << 10
        return self.memory


def descendants() -> "Iterator[Descendant]":
    """Our living descendants, each after its parent."""
    if not _HAS_PROC:
        return
    children: dict[int, list[int]] = {}
    if not _LISTS_CHILDREN:
        for name in filter(str.isdigit, os.listdir("/proc")):
            if found := attempt(Descendant, int(name)):
                children.setdefault(found.parent, []).append(found.pid)
    queue = [os.getpid()]
    for parent in queue:
        if _LISTS_CHILDREN:
            threads = attempt(os.listdir, f"/proc/{parent}/task") or ()
            lists = [read_file(f"/proc/{parent}/task/{thread}/children") for thread in threads]
            children[parent] = [int(word) for word in b" ".join(lists).split()]
        for pid in children.pop(parent, ()):
            if (process := attempt(Descendant, pid)) and not process.dead:
                queue.append(pid)
                yield process


def servers(processes: list[Descendant]) -> set[int]:
    """Those that listen on a socket, their descendants, and those that read their output."""
    listening: set[str] = set()
    for table, state in {"tcp": b"0A", "tcp6": b"0A", "udp": b"07", "udp6": b"07"}.items():
        rows = map(bytes.split, read_file(f"/proc/net/{table}").splitlines()[1:])
        listening.update(f"socket:[{int(row[9])}]" for row in rows if row[3] == state)
    rows = map(bytes.split, read_file("/proc/net/unix").splitlines()[1:])
    listening.update(f"socket:[{int(row[6])}]" for row in rows if row[3:4] == [b"00010000"])
    found: set[int] = set()
    outputs: set[str] = set()
    for process in sorted(processes, key=lambda process: (process.started_at, process.pid)):
        folder = f"/proc/{process.pid}/fd"
        files = {
            n: attempt(os.readlink, f"{folder}/{n}") for n in attempt(os.listdir, folder) or ()
        }
        is_hidden = not any(files.values())  # Those of another user, as a database's are.
        listens = listening if is_hidden else listening.intersection(files.values())
        if listens or process.parent in found or files.get("0") in outputs:
            found.add(process.pid)
            outputs.update(files[n] for n in "12" if (files.get(n) or "").startswith("pipe:"))
    return found


def look_up_user(name: str) -> "tuple[int, int, list[int], str] | None":
    """The id, group, other groups and home of `USER` or `USER:GROUP`, each a name or a number."""

    def table(path: str, width: int) -> list[list[str]]:
        rows = [line.split(":") for line in os.fsdecode(read_file(path)).splitlines()]
        return [row for row in rows if len(row) == width and row[2].isdecimal()]

    user, _, group = name.partition(":")
    user, groups = "0" if user == "root" else user, table("/etc/group", 4)
    unlisted = ["", "", user, "0", "", "/root" if user == "0" else "/"]
    entry = next((row for row in table("/etc/passwd", 7) if user in (row[0], row[2])), unlisted)
    gid = next((row[2] for row in groups if row[0] == group), group or entry[3])
    if not (entry[2].isdecimal() and gid.isdecimal()):
        return None
    others = [int(row[2]) for row in groups if entry[0] and entry[0] in row[3].split(",")]
    return int(entry[2]), int(gid), [int(gid), *others], entry[5]


def take_ids(uid: int, gid: int) -> None:
    """Enter a user namespace in which our one user and group have these numbers."""
    libc = ctypes.CDLL(None, use_errno=True)
    maps = {"uid_map": f"{uid} {os.getuid()} 1", "gid_map": f"{gid} {os.getgid()} 1"}
    libc.prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)  # Or the maps would not be ours to write.
    if libc.unshare(_CLONE_NEWUSER):
        raise OSError(ctypes.get_errno(), "")
    for name, text in {"setgroups": "deny", **maps}.items():
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())
    libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def let_installers_work() -> None:
    """With no other user to give files to or to become, apt, dpkg and tar would all fail."""
    if file := attempt(open, "/etc/apt/apt.conf.d/00-one-user", "wb"):
        with file:
            file.write(b'APT::Sandbox::User "root";\n')
    if known := _CHOWN.get(os.uname().machine):  # Have those calls succeed, and do nothing.
        (machine, calls), load, jump_if, end = known, 0x20, 0x15, 0x06
        steps = [(load, 0, 0, 4), (jump_if, 0, len(calls) + 1, machine), (load, 0, 0, 0)]
        steps += [(jump_if, len(calls) - n, 0, call) for n, call in enumerate(calls)]
        steps += [(end, 0, 0, 0x7FFF0000), (end, 0, 0, 0x00050000)]  # Allow it, or return 0.
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in steps))
        program = struct.pack("HP", len(steps), ctypes.addressof(code))
        ctypes.CDLL(None).prctl(_PR_SET_SECCOMP, 2, program, 0, 0)


def run_child(files: tuple[int, ...], work: "Callable[[], int]") -> "NoReturn":
    status = errno.EIO
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for place, file in enumerate(files):
            os.dup2(file, place)
        os.closerange(3, max(256, *files) + 1)
        status = work()
    except OSError as error:
        status = error.errno or status
    finally:
        os._exit(status)


def open_regular(path: bytes, flags: int) -> int:
    file = os.open(path, flags | os.O_NONBLOCK, 0o666)
    if not stat.S_ISREG(mode := os.fstat(file).st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "")
    return file


def set_aside(path: bytes) -> None:
    if os.path.isdir(path) and not os.path.islink(path):  # It may be too big or locked to remove.
        name = b".displaced-" + os.urandom(8).hex().encode()
        os.rename(path, os.path.join(os.path.dirname(path), name))
    elif os.path.lexists(path):
        os.unlink(path)


def copy(source: int, target: int, limit: int) -> int:
    while chunk := os.read(source, 1 << 18):
        if (limit := limit - len(chunk)) < 0:
            return errno.EFBIG
        while chunk:
            chunk = chunk[os.write(target, chunk) :]
    return 0


def disk_usage(folders: list[str]) -> int:
    mounts = {os.fsdecode(line.split()[1]) for line in read_file("/proc/self/mounts").splitlines()}
    total, queue, seen = 0, list(folders), set(folders) | mounts
    while queue:
        for entry in attempt(lambda: list(os.scandir(queue.pop()))) or ():
            if entry.path not in seen and (found := attempt(os.lstat, entry.path)):
                total += found.st_blocks * 512 // (1 if entry.is_dir() else found.st_nlink or 1)
                if stat.S_ISDIR(found.st_mode):
                    queue.append(entry.path)
    return total


def write_notice(stderr: int, text: str) -> None:
    poll = select.poll()
    poll.register(stderr, select.POLLOUT)
    if poll.poll(0):
        attempt(os.write, stderr, f"\n[{text}]\n".encode())


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def attempt(function: "Callable[..., Any]", *arguments: object) -> "Any":
    """The result of a call, or None if it fails, since any process or file may vanish."""
    try:
        return function(*arguments)
    except (OSError, ValueError, IndexError):
        return None


def main() -> None:
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if os.getpid() == 1:
            prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # Commands cannot trace us, or take our files.
    if os.getpid() == 1 and not _HAS_PROC:
        sys.exit(
            "/proc is not mounted, so processes could not be tracked. Is it a folder in the image?"
        )
    if len(sys.argv) > 1:
        channel = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        channel.connect(sys.argv[1])
    else:
        channel = socket.socket(fileno=0)
    init = SandboxInit(channel)
    try:
        init.serve()
    except (EOFError, ConnectionError):
        pass
    finally:
        if os.getpid() != 1:  # Otherwise the kernel does it.
            init.marked.clear()
            init.sweep()
    os._exit(0)


if __name__ == "__main__":
    main()
