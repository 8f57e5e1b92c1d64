"""broker_client.py amqp|mqtt|beanstalk ADDRESS PORT BYTES

Sends messages through a broker to itself, one at a time, checks each, and prints the bytes moved.
"""

import socket
import sys
from collections.abc import Iterator

from messages import there_and_back

protocol, address, port, work = sys.argv[1:]


def amqp() -> Iterator[bytes]:
    import pika

    with pika.BlockingConnection(pika.ConnectionParameters(address, int(port))) as connection:
        channel = connection.channel()
        channel.queue_declare("queue", exclusive=True)
        deliveries = channel.consume("queue", auto_ack=True)
        for message in there_and_back(work):
            channel.basic_publish("", "queue", message)
            yield next(deliveries)[2]


def mqtt() -> Iterator[bytes]:
    from paho.mqtt.client import Client

    arrived: list[bytes] = []
    client = Client()
    client.on_message = lambda _client, _data, delivery: arrived.append(delivery.payload)
    client.connect(address, int(port))
    client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.subscribe("topic", qos=1)
    for message in there_and_back(work):
        client.publish("topic", message, qos=1)
        while not arrived:
            assert client.loop() == 0, "the connection broke"
        yield arrived.pop()
    client.disconnect()


def beanstalk() -> Iterator[bytes]:
    with socket.create_connection((address, int(port))) as server, server.makefile("rb") as replies:
        for message in there_and_back(work):
            server.sendall(b"put 0 0 60 %d\r\n%s\r\n" % (len(message), message))
            assert replies.readline().startswith(b"INSERTED")
            server.sendall(b"reserve\r\n")
            _, job, size = replies.readline().split()
            yield replies.read(int(size) + 2)[:-2]
            server.sendall(b"delete %s\r\n" % job)
            assert replies.readline() == b"DELETED\r\n"


deliveries = {"amqp": amqp, "mqtt": mqtt, "beanstalk": beanstalk}[protocol]()
for delivered, sent in zip(deliveries, there_and_back(work), strict=True):
    assert delivered == sent, "the message differs"
print(work)
