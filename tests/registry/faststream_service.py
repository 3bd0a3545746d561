"""A FastStream service, whose generated AsyncAPI document is the gate's registry in tests."""

from datetime import datetime
from typing import Annotated, Literal

from faststream.rabbit import ExchangeType, RabbitBroker, RabbitExchange, RabbitQueue
from pydantic import BaseModel, Field


class CardPayment(BaseModel):
    method: Literal["card"]
    last_digits: str = Field(pattern=r"^\d{4}$")


class TransferPayment(BaseModel):
    method: Literal["transfer"]
    iban: str


class Category(BaseModel):
    name: str
    parent: Category | None = None


class Order(BaseModel):
    id: int
    amount: float = Field(gt=0)
    payment: Annotated[CardPayment | TransferPayment, Field(discriminator="method")]
    position: tuple[int, str] | None = None
    category: Category | None = None
    created_at: datetime | None = None


class Invoice(BaseModel):
    order_id: int
    total: float = Field(le=1000)


def create_broker(url, received_orders):
    """Return a broker that appends each order to `received_orders` and publishes an invoice."""
    broker = RabbitBroker(url, logger=None)
    exchange = RabbitExchange("orders", type=ExchangeType.TOPIC, durable=True)
    queue = RabbitQueue("billing", durable=True, routing_key="order.created.{region}")

    @broker.subscriber(queue, exchange)
    @broker.publisher(exchange=exchange, routing_key="invoice.issued")
    async def issue_invoice(order: Order) -> Invoice:
        received_orders.append(order)
        # An order above 1000 produces an invoice that violates the service's own contract.
        return Invoice.model_construct(order_id=order.id, total=order.amount)

    return broker
