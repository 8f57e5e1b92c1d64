"""Real containers under crun, with the mounts and the one variable of docs/containers.md."""

import json
import os
import re
import shutil
from pathlib import Path

from containers import layouts, services
from containers.harness import HERE, ContainerTest, main
from containers.layouts import PORT
from containers.namespaces import has_real_users
from support import LOCAL, build_path

LIBRARY = "/opt/rspreload"
MIB = 1 << 20


def add_file(image, source, name):
    target = image / str(name).lstrip("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


class Runtime(ContainerTest):
    def setUp(self):
        super().setUp()
        self.layout = layouts.published(self.site, False)
        self.image = self.site.folder / "image"
        self.library = self.site.folder / "library"
        self.library.mkdir()
        for name in ("proc", "dev", "run/rspreload", LIBRARY[1:]):
            (self.image / name).mkdir(parents=True)
        self.count = 0

    def run_in(self, container, command):
        """Its root is read-only, and it has every kind of namespace, and no capability."""
        self.count += 1
        bundle = self.site.folder / f"bundle{self.count}"
        bundle.mkdir()
        network = f"/proc/{container.network.pid}/ns/net"
        own = ["pid", "ipc", "uts", "mount"] + ["user"] * has_real_users()
        linux = {"namespaces": [{"type": "network", "path": network}, *({"type": k} for k in own)]}
        if has_real_users():
            mapping = [{"containerID": 0, "hostID": container.user, "size": 1}]
            linux |= {"uidMappings": mapping, "gidMappings": mapping}

        def bind(source, destination, *options):
            options = ["bind", *options]
            return {"source": str(source), "destination": destination, "options": options}

        configuration = {
            "ociVersion": "1.0.2",
            "root": {"path": str(self.image), "readonly": True},
            "process": {
                "args": [str(word) for word in command],
                "cwd": "/",
                "user": {"uid": 0, "gid": 0},
                "env": ["PATH=/bin", f"LD_PRELOAD={LIBRARY}/librspreload.so"],
                "capabilities": {},
                "noNewPrivileges": True,
            },
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
                bind(self.library, LIBRARY, "ro"),
                bind(self.site.directory, "/run/rspreload"),
            ],
            "linux": linux,
        }
        (bundle / "config.json").write_text(json.dumps(configuration))
        crun = ["crun", "--root", self.site.folder / "state", "--cgroup-manager=disabled"]
        self.site.callback(LOCAL.run, [*crun, "delete", "--force", bundle.name])
        # It needs no cgroup, and refuses a host that has both versions of them mounted.
        hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /sys/fs/cgroup; exec "$@"']
        run = [*crun, "run", "--no-new-keyring", "--bundle", bundle, bundle.name]
        return self.start(LOCAL, [*hide, "-", *run], {})

    def run_pair(self, server_command, client_command, payload):
        server = self.run_in(self.layout.server, server_command)
        server.host = self.layout.server
        server.wait_for_port(PORT)
        before = self.site.tcp_bytes()
        output = self.run_in(self.layout.client, client_command).finish()
        self.assertLess(self.site.tcp_bytes() - before, 0.05 * payload)
        return output

    def test_redis(self):
        for part in Path(build_path("preload")).glob("librspreload*.so"):
            shutil.copy(part, self.library)
        for name in ("redis-server", "redis-benchmark"):
            program = shutil.which(name)
            add_file(self.image, program, f"/bin/{name}")
            for library in re.findall(r"/\S+", LOCAL.run(["ldd", program])):
                add_file(self.image, library, library)
        options = ["-t", "set", "-c", 2, "-d", 8192, "-n", 16384]
        client = services.redis_benchmark(self.layout, *options)
        self.run_pair(services.redis_server(self.layout), client, 128 * MIB)

    def add_musl_pump(self):
        """With the files and names of libc that Alpine has."""
        name = "libc.musl-x86_64.so.1"
        add_file(self.image, "/lib/ld-musl-x86_64.so.1", "/lib/ld-musl-x86_64.so.1")
        (self.image / "lib" / name).symlink_to("ld-musl-x86_64.so.1")
        (self.image / "bin").mkdir(exist_ok=True)
        named = self.site.folder / name
        LOCAL.run(["musl-gcc", "-shared", f"-Wl,-soname,{name}", "-xc", "/dev/null", "-o", named])
        pump = self.image / "bin/musl-pump"
        LOCAL.run(["musl-gcc", HERE / "pump.c", "-Wl,--no-as-needed", named, "-o", pump])

    def run_pumps(self, server, client):
        command = [client, self.layout.address, self.layout.port, 8192]
        return self.run_pair([server, "0.0.0.0", PORT], command, 128 * MIB)

    def test_alpines_layout(self):
        for part in Path(build_path("preload")).glob("librspreload*.so"):
            shutil.copy(part, self.library)
        shutil.copy(build_path("musl/preload/librspreload-musl.so"), self.library)
        self.add_musl_pump()
        self.run_pumps("musl-pump", "musl-pump")

    def test_an_image_with_only_glibc_2_28(self):
        script, folder = HERE.parents[1] / "scripts/portable", build_path("portable")
        built = LOCAL.run([script, "--build", folder], timeout=1200).strip()
        shutil.copytree(built, self.library, dirs_exist_ok=True)
        options = (folder / "meson-private/cmd_line.txt").read_text()
        sysroot = Path(re.search(r"--sysroot=(\S+)", options)[1])
        for name in ("ld-linux*.so.*", "libc.so.6", "libdl.so.2", "libpthread.so.0"):
            for library in (sysroot / "lib64").glob(name):
                add_file(self.image, library, f"/lib64/{library.name}")
        (self.image / "bin").mkdir()
        gcc = ["gcc", f"--sysroot={sysroot}", f"-B{sysroot}/usr/lib64", f"-L{sysroot}/usr/lib64"]
        headers = ["-idirafter", f"/usr/include/{os.uname().machine}-linux-gnu"]
        headers += ["-idirafter", "/usr/include"]
        LOCAL.run([*gcc, *headers, HERE / "pump.c", "-o", self.image / "bin/pump"])

        self.assertEqual(self.run_pumps("pump", "pump"), "glibc 2.28\n")
        report = self.run_in(self.layout.client, [f"{LIBRARY}/rspreload", "doctor"]).finish()
        self.assertRegex(report, rf"ok +preload: {LIBRARY}/librspreload.so")
        self.assertRegex(report, r"ok +directory: /run/rspreload")
        if os.uname().machine == "x86_64":
            self.add_musl_pump()
            self.run_pumps("musl-pump", "pump")
            self.run_pumps("pump", "musl-pump")


if __name__ == "__main__":
    main()
