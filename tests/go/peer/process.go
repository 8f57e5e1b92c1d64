// What a Go program does besides I/O, most of it while lanes are busy.
package main

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"
)

const nobody = 65534

func describe([]string) {
	opened := must(must(os.Open("/proc/self/exe")).Stat())
	fmt.Printf("%q %q %q %d %d %q\n", os.Args, must(os.Executable()),
		must(os.ReadFile("/proc/self/comm")), opened.Size(),
		must(os.Stat("/proc/self/exe")).Size(), must(os.ReadFile("/proc/self/cmdline")))
	fmt.Println(must(os.Readlink(fmt.Sprintf("/proc/%d/exe", os.Getpid()))),
		must(os.Lstat("/proc/self/exe")).Mode())
	for _, variable := range os.Environ() {
		if strings.HasPrefix(variable, "RSPRELOAD_GO_") {
			fmt.Println(variable)
		}
	}
}

func itself([]string) {
	describe(nil)
	for _, path := range []string{must(os.Executable()), "/proc/self/exe", os.Args[0]} {
		fmt.Println(strings.Fields(string(must(exec.Command(path, "describe").Output())))[2])
	}
	check(syscall.Exec("/proc/self/exe", []string{"again", "copy"}, os.Environ()))
}

// Copies standard input to standard output, or the given count of bytes.
func copyInput(arguments []string) {
	if len(arguments) == 0 {
		must(io.Copy(os.Stdout, os.Stdin))
	} else {
		must(io.CopyN(os.Stdout, os.Stdin, int64(must(strconv.Atoi(arguments[0])))))
	}
}

func children(arguments []string) {
	whileBusy(arguments, func(round int) {
		expect(string(must(exec.Command("echo", "child").Output())) == "child\n", "no output")
		expect(exec.Command("/dev/null").Run() != nil, "ran what cannot run")
	})
	// A child inherits a busy connection, and reads what was sent before it started.
	connection := dial(arguments)
	exchange(connection, 1<<21)
	must(connection.Write(noise[:1000]))
	child := exec.Command(os.Args[0], "copy", "1000")
	child.Stdin = must(connection.(*net.TCPConn).File())
	expect(bytes.Equal(must(child.Output()), noise[:1000]), "the child read other bytes")
}

func recoversFromFault() (recovered bool) {
	defer func() { recovered = recover() != nil }()
	var nowhere *int
	return *nowhere == 0
}

func signals(arguments []string) {
	const realTime = syscall.Signal(40)
	heard := make(chan os.Signal, 1)
	signal.Notify(heard, syscall.SIGUSR1, realTime)
	whileBusy(arguments, func(int) {
		for _, number := range []syscall.Signal{syscall.SIGUSR1, realTime} {
			check(syscall.Kill(os.Getpid(), number))
			expect(<-heard == number, "another signal")
		}
		// Go ignores this one, in whichever thread.
		for _, task := range must(os.ReadDir("/proc/self/task")) {
			syscall.Tgkill(os.Getpid(), must(strconv.Atoi(task.Name())), realTime+1)
		}
		expect(recoversFromFault(), "no panic")
		runtime.GC()
	})
}

func profile(arguments []string) {
	var packed bytes.Buffer
	check(pprof.StartCPUProfile(&packed))
	echoClient(arguments)
	readZeroes()
	pprof.StopCPUProfile()
	names := must(io.ReadAll(must(gzip.NewReader(&packed))))
	expect(bytes.Contains(names, []byte("main.readZeroes")), "system calls have no caller")
}

// Go blocks signals while it starts a child, so a sample from that time comes as they are let in.
func profileSpawns([]string) {
	for start := time.Now(); ; {
		var packed bytes.Buffer
		check(pprof.StartCPUProfile(&packed))
		for i := 0; i < 200; i++ {
			check(exec.Command("/bin/true").Run())
		}
		pprof.StopCPUProfile()
		names := must(io.ReadAll(must(gzip.NewReader(&packed))))
		if bytes.Contains(names, []byte("runtime.rtsigprocmask")) {
			return
		}
		expect(time.Since(start) < 90*time.Second, "samples are charged to the child's last call")
	}
}

// All its time is spent in the kernel.
//
//go:noinline
func readZeroes() {
	file, buffer := must(os.Open("/dev/zero")), make([]byte, 1<<22)
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	for end := usage.Stime.Nano() + 2e8; usage.Stime.Nano() < end; {
		must(file.Read(buffer))
		check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	}
}

// A goroutine that ends while locked to its thread ends the thread.
func endThreads(count int) {
	for done := make(chan bool); count > 0; count-- {
		go func() {
			runtime.LockOSThread()
			syscall.Close(-1)
			done <- recoversFromFault()
		}()
		expect(<-done, "no panic")
	}
}

func threads(arguments []string) {
	mappings := func() int { return bytes.Count(must(os.ReadFile("/proc/self/maps")), []byte("\n")) }
	whileBusy(arguments, func(int) { endThreads(2) })
	before := mappings()
	endThreads(500)
	for start := time.Now(); mappings() > before+200; time.Sleep(time.Millisecond) {
		expect(time.Since(start) < time.Minute, "stacks are left behind:", before, mappings())
	}
}

func expectOfEveryThread(line string) {
	for _, path := range must(filepath.Glob("/proc/self/task/*/status")) {
		// One that is ending has no memory any more, and runs nothing.
		if status, _ := os.ReadFile(path); bytes.Contains(status, []byte("VmSize")) {
			expect(bytes.Contains(status, []byte(line)), "no", line, "in", string(status))
		}
	}
}

func awaitPreloadsThread() {
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		for _, path := range must(filepath.Glob("/proc/self/task/*/comm")) {
			if name, _ := os.ReadFile(path); bytes.HasPrefix(name, []byte("rspreload")) {
				return
			}
		}
		expect(time.Since(start) < time.Minute, "the preload has no thread")
	}
}

// New connections keep becoming busy, so that any thread may start the preload's at any moment.
func rights(arguments []string) {
	for i := 0; i < 4; i++ {
		go func() {
			for {
				connection := dial(arguments)
				exchange(connection, 1<<23)
				connection.Close()
			}
		}()
	}
	for id := nobody - must(strconv.Atoi(arguments[2])); id <= nobody; id++ {
		awaitPreloadsThread()
		check(syscall.Setgid(id))
		expectOfEveryThread(fmt.Sprintf("Gid:\t%d\t%[1]d\t%[1]d", id))
	}
	awaitPreloadsThread()
	check(syscall.Setuid(nobody))
	expectOfEveryThread(fmt.Sprintf("Uid:\t%d\t%[1]d\t%[1]d", nobody))
	awaitPreloadsThread()
	expectOfEveryThread(fmt.Sprintf("Uid:\t%d\t%[1]d\t%[1]d", nobody))
}

const load, jumpIfEqual, jumpIfSet, give = 0x20, 0x15, 0x45, 0x06
const allow, refuse, kill = 0x7fff0000, 0x50000 | uint32(syscall.EPERM), 0x80000000
const sysSeccomp, sysClone3 = 317, 435

var filters = map[string][]syscall.SockFilter{
	// Go without cgo never makes this call, and libc starts threads with it.
	"no-libc-threads": {
		{Code: load},
		{Code: jumpIfEqual, K: sysClone3, Jt: 1},
		{Code: give, K: allow},
		{Code: give, K: kill},
	},
	// As with systemd's MemoryDenyWriteExecute.
	"no-new-code": {
		{Code: load},
		{Code: jumpIfEqual, K: syscall.SYS_MPROTECT, Jf: 2},
		{Code: load, K: 32},
		{Code: jumpIfSet, K: syscall.PROT_EXEC, Jt: 1},
		{Code: give, K: allow},
		{Code: give, K: refuse},
	},
}

func installFilter(name string) {
	const noNewPrivileges, setFilter, allThreads = 38, 1, 1
	program := syscall.SockFprog{Len: uint16(len(filters[name])), Filter: &filters[name][0]}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	syscall.RawSyscall6(syscall.SYS_PRCTL, noNewPrivileges, 1, 0, 0, 0, 0)
	_, _, failure := syscall.RawSyscall(sysSeccomp, setFilter, allThreads, uintptr(unsafe.Pointer(&program)))
	expect(failure == 0, failure)
}

// Installs a filter while it has a lane, and goes on in new threads.
func filter(arguments []string) {
	connection := dial(arguments)
	fmt.Println(exchange(connection, must(strconv.Atoi(arguments[2]))/2))
	installFilter("no-libc-threads")
	for i := 0; i < 20; i++ {
		endThreads(2)
		exchange(connection, 1)
	}
}

// Takes a filter's name, and a command to run under it.
func under(arguments []string) {
	installFilter(arguments[0])
	check(syscall.Exec(must(exec.LookPath(arguments[1])), arguments[1:], os.Environ()))
}
