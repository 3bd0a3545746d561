"""A validating relay on aio-pika and fastjsonschema, written as their documentation suggests."""

import asyncio
import gzip
import json
import ssl
import sys
from pathlib import Path

import aio_pika
import fastjsonschema

PARAMETERS = json.loads(sys.argv[1])
FORMATS = {"uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"}
VALIDATORS = {
    file.stem: fastjsonschema.compile(json.loads(file.read_text()), formats=FORMATS)
    for file in Path(PARAMETERS["schemas"]).iterdir()
}


def is_valid(message: aio_pika.abc.AbstractIncomingMessage) -> bool:
    try:
        compressed = message.content_encoding == "gzip"
        body = json.loads(gzip.decompress(message.body) if compressed else message.body)
        name, payload = (
            (body["type"], body["data"]) if PARAMETERS["envelope"] else (message.type, body)
        )
        VALIDATORS[name](payload)
    except ValueError, KeyError, TypeError, OSError, EOFError:
        return False
    return True


async def main() -> None:
    context = ssl.create_default_context(cafile=PARAMETERS["ca"]) if PARAMETERS["ca"] else None
    source = await aio_pika.connect(PARAMETERS["url"], ssl_context=context)
    target = await aio_pika.connect(PARAMETERS["url"], ssl_context=context)
    exchange = await (await target.channel(on_return_raises=True)).get_exchange(
        PARAMETERS["exchange"]
    )

    # aio-pika runs each call as a task of its own, so confirms overlap up to the prefetch.
    async def relay_message(message: aio_pika.abc.AbstractIncomingMessage) -> None:
        if is_valid(message):
            await exchange.publish(message, message.routing_key or "")
            await message.ack()
        else:
            await message.reject(requeue=False)

    consumer = await source.channel()
    await consumer.set_qos(prefetch_count=PARAMETERS["prefetch"])
    for name in PARAMETERS["queues"]:
        await (await consumer.get_queue(name)).consume(relay_message)
    await asyncio.Future()


asyncio.run(main())
