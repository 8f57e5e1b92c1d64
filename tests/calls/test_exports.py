"""Each of libc's exports that takes a descriptor or makes a process is wrapped, or need not be.

Arguments: the preload, then the C compiler.
"""

import platform
import re
import subprocess
import sys
import unittest
from pathlib import Path

PRELOAD, *COMPILER = sys.argv[1:]

HEADERS = """
    aio dirent execinfo fcntl grp malloc mqueue netdb poll pty resolv sched signal spawn stdio
    stdlib termios unistd utmp wchar wordexp netinet/in sys/epoll sys/eventfd sys/fanotify sys/file
    sys/inotify sys/ioctl sys/mman sys/mount sys/pidfd sys/select sys/sendfile sys/signalfd
    sys/socket sys/stat sys/statfs sys/statvfs sys/time sys/timerfd sys/uio sys/xattr
"""
TAKES_A_DESCRIPTOR = re.compile(r"\bint\s+_*(\w*fd\w*|fildes|socket|s)\s*[,)]")
MAKES_A_PROCESS = re.compile(
    r"fork|spawnp?$|clone|^_*f?exec[lv]|system$|^popen|daemon|^wordexp|pidfd"
)

NEED_NO_WRAPPER = {
    "the kernel refuses a socket, or touches only its inode": """
        __openat64_2 __openat_2 __pread64_chk __pread_chk __ptsname_r_chk __readlinkat_chk
        __ttyname_r_chk faccessat fallocate fallocate64 fanotify_mark fchdir fchmod fchmodat fchown
        fchownat fdatasync fdopendir fgetxattr flistxattr flock fpathconf fremovexattr fsconfig
        fsetxattr fsmount fspick fstat fstat64 fstatat fstatat64 fstatfs fstatfs64 fstatvfs
        fstatvfs64 fsync ftruncate ftruncate64 futimens futimes futimesat getdents64 getdirentries
        getdirentries64 grantpt inotify_add_watch inotify_rm_watch isatty isfdtype linkat lockf
        lockf64 login_tty lseek lseek64 mkdirat mkfifoat mknodat mount_setattr move_mount
        name_to_handle_at open_by_handle_at open_tree openat openat64 posix_fadvise posix_fadvise64
        posix_fallocate posix_fallocate64 pread pread64 preadv preadv64 ptsname ptsname_r pwrite
        pwrite64 pwritev pwritev64 readahead readlinkat renameat renameat2 scandirat scandirat64
        symlinkat sync_file_range syncfs tcdrain tcflow tcflush tcgetattr tcgetpgrp tcgetsid
        tcsendbreak tcsetattr tcsetpgrp tee timerfd_gettime timerfd_settime ttyname ttyname_r
        unlinkat unlockpt utimensat vmsplice __fxstat __fxstat64 __fxstatat __fxstatat64 __xmknodat
    """,
    "it is only for an eventfd": "eventfd_read eventfd_write",
    "it concerns addresses, and the leg has the true ones": """
        bindresvport getipv4sourcefilter getsourcefilter setipv4sourcefilter setsourcefilter
    """,
    "it follows a call that has moved the connection to TCP": """
        aio_cancel aio_cancel64 mmap mmap64 sockatmark
    """,
    "it runs the handlers of pthread_atfork(), or registers them": """
        __fork fork forkpty __register_atfork pthread_atfork
    """,
    "the child's own calls are wrapped": "" if platform.machine() == "x86_64" else "__vfork vfork",
    "it gives a spawned process no socket": """
        posix_spawn_file_actions_addclose posix_spawn_file_actions_addfchdir_np
        posix_spawn_file_actions_addopen posix_spawn_file_actions_addtcsetpgrp_np
    """,
    "it reaches a process, but none of its descriptors": """
        pidfd_getpid pidfd_open pidfd_send_signal process_madvise process_mrelease
    """,
}


def run(*command, text=""):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def exports(library):
    lines = run("nm", "-PD", "--defined-only", library).splitlines()
    return {line.split()[0].partition("@")[0] for line in lines if "GLIBC_PRIVATE" not in line}


def declared_with_a_descriptor():
    source = "".join(
        f"#if __has_include(<{name}.h>)\n#include <{name}.h>\n#endif\n" for name in HEADERS.split()
    )
    text = run(
        *COMPILER, "-D_GNU_SOURCE", "-D_FORTIFY_SOURCE=2", "-O", "-E", "-P", "-", text=source
    )
    prototypes = re.findall(r"\bextern\b[^;({]*?(\w+)\s*(\([^;{]*)", text)
    return {name for name, parameters in prototypes if TAKES_A_DESCRIPTOR.search(parameters)}


class Exports(unittest.TestCase):
    maxDiff = None

    def test_each_is_classed(self):
        libc = re.search(r"/\S*/libc[.-][^/\s]*$", Path("/proc/self/maps").read_text(), re.M)[0]
        names = exports(libc)
        concerned = names & declared_with_a_descriptor()
        concerned |= {name for name in names if MAKES_A_PROCESS.search(name)}
        self.assertLessEqual({"read", "fstat", "sendfile", "posix_spawn", "vfork"}, concerned)

        classed = {name for group in NEED_NO_WRAPPER.values() for name in group.split()}
        self.assertEqual(" ".join(sorted(concerned - classed - exports(PRELOAD))), "")
        self.assertEqual(classed & exports(PRELOAD), set())


unittest.main(argv=sys.argv[:1])
