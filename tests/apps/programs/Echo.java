import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.util.Arrays;
import java.util.Random;

/**
 * Echo blocking|nio server ADDRESS PORT, or blocking|nio client ADDRESS PORT BYTES.
 *
 * <p>The client sends seeded writes of mixed sizes, checks each echo, half-closes, and prints the
 * bytes moved.
 */
public final class Echo {
    private static final int LARGEST = 1 << 15;

    private interface Exchange {
        byte[] echo(byte[] data) throws IOException;
    }

    public static void main(String[] words) throws IOException {
        var address = new InetSocketAddress(words[2], Integer.parseInt(words[3]));
        switch (words[0] + " " + words[1]) {
            case "blocking server" -> serveBlocking(address);
            case "nio server" -> serveNio(address);
            case "blocking client" -> callBlocking(address, Integer.parseInt(words[4]));
            case "nio client" -> callNio(address, Integer.parseInt(words[4]));
            default -> throw new IllegalArgumentException(words[0] + " " + words[1]);
        }
    }

    private static void serveBlocking(InetSocketAddress address) throws IOException {
        try (var listener = new ServerSocket()) {
            listener.bind(address);
            try (var socket = listener.accept()) {
                socket.setTcpNoDelay(true);
                socket.getInputStream().transferTo(socket.getOutputStream());
            }
        }
    }

    private static void serveNio(InetSocketAddress address) throws IOException {
        try (var listener = ServerSocketChannel.open().bind(address);
                var channel = listener.accept();
                var selector = Selector.open()) {
            channel.socket().setTcpNoDelay(true);
            var key = channel.configureBlocking(false).register(selector, 0);
            var buffer = ByteBuffer.allocateDirect(LARGEST);
            while (read(key, buffer.clear()) >= 0) {
                write(key, buffer.flip());
            }
        }
    }

    private static void callBlocking(InetSocketAddress address, int work) throws IOException {
        try (var socket = new Socket()) {
            socket.connect(address);
            converse(work, data -> {
                socket.getOutputStream().write(data);
                return socket.getInputStream().readNBytes(data.length);
            });
            socket.shutdownOutput();
            check(socket.getInputStream().read() < 0, "more came than was sent");
        }
    }

    private static void callNio(InetSocketAddress address, int work) throws IOException {
        try (var channel = SocketChannel.open(); var selector = Selector.open()) {
            var key = channel.configureBlocking(false).register(selector, 0);
            channel.connect(address);
            while (!channel.finishConnect()) {
                await(key, SelectionKey.OP_CONNECT);
            }
            converse(work, data -> {
                write(key, ByteBuffer.wrap(data));
                var echo = ByteBuffer.allocate(data.length);
                while (echo.hasRemaining()) {
                    check(read(key, echo) >= 0, "the echo ended early");
                }
                return echo.array();
            });
            channel.shutdownOutput();
            check(read(key, ByteBuffer.allocate(1)) < 0, "more came than was sent");
        }
    }

    private static void converse(int work, Exchange exchange) throws IOException {
        var chance = new Random(1);
        long moved = 0;
        while (moved < work) {
            var data = new byte[1 + chance.nextInt(LARGEST >> chance.nextInt(12))];
            chance.nextBytes(data);
            check(Arrays.equals(exchange.echo(data), data), "the echo differs");
            moved += 2L * data.length;
        }
        System.out.println(moved);
    }

    private static void await(SelectionKey key, int operation) throws IOException {
        key.interestOps(operation);
        key.selector().select();
        key.selector().selectedKeys().clear();
    }

    private static int read(SelectionKey key, ByteBuffer buffer) throws IOException {
        await(key, SelectionKey.OP_READ);
        return ((SocketChannel) key.channel()).read(buffer);
    }

    private static void write(SelectionKey key, ByteBuffer buffer) throws IOException {
        while (buffer.hasRemaining()) {
            await(key, SelectionKey.OP_WRITE);
            ((SocketChannel) key.channel()).write(buffer);
        }
    }

    private static void check(boolean holds, String fault) {
        if (!holds) {
            throw new AssertionError(fault);
        }
    }
}
