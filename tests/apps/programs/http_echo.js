// http_echo.js server ADDRESS PORT, or client ADDRESS PORT BYTES.
// The client posts bodies on kept-alive connections, checks the echoes, and prints the bytes moved.
// It does so twice, so that new connections get the descriptor numbers of closed ones.
"use strict";
const assert = require("assert");
const crypto = require("crypto");
const http = require("http");

const [role, host, port, work] = process.argv.slice(2);

function post(agent, body) {
  // Bun 1.3's http.request() sometimes never answers, also on plain TCP.
  if (process.versions.bun)
    return fetch(`http://${host}:${port}/`, { method: "POST", body })
      .then((response) => response.arrayBuffer())
      .then((bytes) => Buffer.from(bytes));
  return new Promise((resolve, reject) => {
    const request = http.request({ host, port, agent, method: "POST" }, (response) => {
      const parts = [];
      response.on("data", (part) => parts.push(part));
      response.on("end", () => resolve(Buffer.concat(parts)));
      response.on("error", reject);
    });
    request.on("error", reject);
    request.end(body);
  });
}

async function converse() {
  const agent = new http.Agent({ keepAlive: true });
  const noise = crypto.randomBytes(100000);
  let moved = 0;
  while (moved < work / 4) {
    const body = noise.subarray(crypto.randomInt(noise.length));
    assert((await post(agent, body)).equals(body), "the echo differs");
    moved += 2 * body.length;
  }
  agent.destroy();
  return moved;
}

async function call() {
  let moved = 0;
  for (let round = 0; round < 2; round++) {
    for (const bytes of await Promise.all([converse(), converse()])) moved += bytes;
  }
  console.log(String(moved));
}

if (role === "server") {
  const server = http.createServer((request, response) => request.pipe(response));
  server.keepAliveTimeout = 60000;
  server.listen(port, host);
} else {
  call();
}
