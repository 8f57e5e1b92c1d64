// A Go program for the tests and the benchmarks. Each mode checks its own work, and panics if it
// is wrong. Those that move bytes print how many.
package main

import (
	"bytes"
	"fmt"
	"io"
	"math/rand"
	"net"
	"net/http"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"
)

var modes = map[string]func(arguments []string){
	"server":         serveEcho,
	"client":         echoClient,
	"http-server":    serveHTTP,
	"ping":           ping,
	"http-client":    httpClient,
	"other-calls":    otherCalls,
	"itself":         itself,
	"describe":       describe,
	"children":       children,
	"copy":           copyInput,
	"signals":        signals,
	"profile":        profile,
	"profile-spawns": profileSpawns,
	"group":          func([]string) { fmt.Println(os.Getegid()) },
	"threads":        threads,
	"rights":         rights,
	"filter":         filter,
	"under":          under,
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func expect(holds bool, what ...any) {
	if !holds {
		panic(fmt.Sprintln(what...))
	}
}

// The first two arguments are an address and a port.
func listen(arguments []string) net.Listener {
	return must(net.Listen("tcp", net.JoinHostPort(arguments[0], arguments[1])))
}

func dial(arguments []string) net.Conn {
	return must(net.Dial("tcp", net.JoinHostPort(arguments[0], arguments[1])))
}

func serveEcho(arguments []string) {
	for listener := listen(arguments); ; {
		go func(connection net.Conn) {
			defer connection.Close()
			// The wrappers keep io.Copy from using splice(), which stays on TCP.
			io.Copy(struct{ io.Writer }{connection}, struct{ io.Reader }{connection})
		}(must(listener.Accept()))
	}
}

var noise = func() []byte {
	data := make([]byte, 1<<16)
	rand.New(rand.NewSource(1)).Read(data)
	return data
}()

// exchange has at least `size` bytes echoed, and returns the bytes moved in both directions.
func exchange(connection net.Conn, size int) (moved int) {
	answer := make([]byte, len(noise))
	for moved < 2*size {
		message := noise[rand.Intn(len(noise)/2):][:1+rand.Intn(len(noise)/2)]
		must(connection.Write(message))
		must(io.ReadFull(connection, answer[:len(message)]))
		expect(bytes.Equal(message, answer[:len(message)]), "wrong bytes after", moved)
		moved += 2 * len(message)
	}
	return moved
}

// whileBusy repeats `step` beside four busy connections, until they have moved the third argument's
// count of bytes. It runs at least once after that, when they surely have their lanes.
func whileBusy(arguments []string, step func(round int)) {
	const connections = 4
	results := make(chan int, connections)
	var steps sync.WaitGroup
	steps.Add(1)
	for i := 0; i < connections; i++ {
		go func() {
			connection := dial(arguments)
			results <- exchange(connection, must(strconv.Atoi(arguments[2]))/2/connections)
			steps.Wait()
			results <- exchange(connection, len(noise))
		}()
	}
	for round, isLast := 0, false; !isLast; round++ {
		isLast = len(results) == connections
		step(round)
		time.Sleep(5 * time.Millisecond)
	}
	steps.Done()
	moved := 0
	for i := 0; i < 2*connections; i++ {
		moved += <-results
	}
	fmt.Println(moved)
}

func echoClient(arguments []string) {
	whileBusy(arguments, func(int) {})
}

func serveHTTP(arguments []string) {
	check(http.Serve(listen(arguments), http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Write(noise[:64])
	})))
}

// timed repeats `step` for that many seconds, and prints the count and the time taken.
func timed(seconds string, step func()) {
	count, start, limit := 0, time.Now(), must(time.ParseDuration(seconds+"s"))
	for ; count%64 != 0 || time.Since(start) < limit; count++ {
		step()
	}
	fmt.Println(count, time.Since(start).Seconds())
}

func ping(arguments []string) {
	connection, message := dial(arguments), make([]byte, 64)
	timed(arguments[2], func() {
		must(connection.Write(message))
		must(io.ReadFull(connection, message))
	})
}

func httpClient(arguments []string) {
	url := "http://" + net.JoinHostPort(arguments[0], arguments[1])
	timed(arguments[2], func() {
		body := must(http.Get(url)).Body
		expect(must(io.Copy(io.Discard, body)) == 64, "a short answer")
		body.Close()
	})
}

func otherCalls(arguments []string) {
	defer listen([]string{"127.0.0.1", "0"}).Close()
	file, buffer := must(syscall.Open("/dev/zero", syscall.O_RDONLY, 0)), make([]byte, 1)
	timed(arguments[0], func() { must(syscall.Read(file, buffer)) })
}

func main() {
	modes[os.Args[1]](os.Args[2:])
}
