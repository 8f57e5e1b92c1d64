<?php
// socket_echo.php server ADDRESS PORT, or client ADDRESS PORT BYTES: echoes by the sockets extension.
// The client checks each echo, and prints the bytes moved. It writes in turn through PHP's own
// streams, so that a preload that sees only one of the two would mix up the bytes.

set_error_handler(function ($number, $text) {
    throw new ErrorException($text);
});

function send_all(Socket $socket, string $data): void
{
    while ($data !== '') {
        $data = substr($data, socket_write($socket, $data));
    }
}

function serve(string $address, int $port): void
{
    $listener = socket_create(AF_INET, SOCK_STREAM, SOL_TCP);
    socket_bind($listener, $address, $port);
    socket_listen($listener);
    while ($client = socket_accept($listener)) {
        socket_set_option($client, SOL_TCP, TCP_NODELAY, 1);
        do {
            [$readable, $none] = [[$client], null];
            socket_select($readable, $none, $none, null);
            send_all($client, $data = socket_read($client, 1 << 16));
        } while ($data !== '');
        socket_close($client);
    }
}

function call(string $address, int $port, int $work): void
{
    $stream = stream_socket_client("tcp://$address:$port");
    $socket = socket_import_stream($stream);
    socket_set_option($socket, SOL_TCP, TCP_NODELAY, 1);
    $noise = random_bytes(1 << 15);
    for ($moved = $turn = 0; $moved < $work; $moved += 2 * strlen($data)) {
        $data = substr($noise, mt_rand(0, strlen($noise) - 1));
        $turn++ % 2 ? send_all($socket, $data) : fwrite($stream, $data);
        socket_recv($socket, $echo, strlen($data), MSG_WAITALL);
        if ($echo !== $data) {
            throw new Exception('the echo differs');
        }
    }
    echo "$moved\n";
}

$argv[1] === 'server' ? serve($argv[2], (int) $argv[3]) : call($argv[2], (int) $argv[3], (int) $argv[4]);
