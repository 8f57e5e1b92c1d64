// bun_echo.js server ADDRESS PORT, or client ADDRESS PORT BYTES: echoes on Bun's own sockets.
// The client checks each echo, and prints the bytes moved.
"use strict";
const assert = require("assert");
const crypto = require("crypto");

const [role, hostname, port, work] = process.argv.slice(2);

// A write may be short, and Bun keeps nothing back.
function flush(socket, more = Buffer.alloc(0)) {
  const pending = Buffer.concat([socket.data ?? Buffer.alloc(0), more]);
  socket.data = pending.subarray(pending.length ? Math.max(socket.write(pending), 0) : 0);
}

function serve() {
  Bun.listen({
    hostname,
    port: Number(port),
    socket: { data: flush, drain: (socket) => flush(socket) },
  });
}

function call() {
  const noise = crypto.randomBytes(1 << 14);
  let awaited = Buffer.alloc(0);
  let moved = 0;

  function ask(socket) {
    awaited = noise.subarray(crypto.randomInt(noise.length));
    flush(socket, awaited);
  }

  function data(socket, echo) {
    assert(echo.equals(awaited.subarray(0, echo.length)), "the echo differs");
    awaited = awaited.subarray(echo.length);
    moved += 2 * echo.length;
    if (awaited.length) return;
    if (moved < work) return ask(socket);
    console.log(String(moved));
    process.exit(0);
  }

  function fail(socket, error) {
    console.error(error ?? "the connection has ended");
    process.exit(1);
  }

  Bun.connect({
    hostname,
    port: Number(port),
    socket: { open: ask, data, drain: (socket) => flush(socket), close: fail, error: fail },
  });
}

if (role === "server") serve();
else call();
