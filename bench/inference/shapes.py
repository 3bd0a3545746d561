"""Message shapes. Tune the inference only on TUNED_SHAPES, and move a shape there if you use it."""

from bench.inference.generators import (
    BOOLEAN,
    DATE,
    DATE_TIME,
    EMAIL,
    INTEGER,
    IPV4,
    NUMBER,
    SKU,
    TEXT,
    URI,
    UUID,
    WORD,
    create_choice,
    create_list,
    create_map,
    create_nullable,
    create_optional,
    create_record,
    create_tuple,
    create_union,
)

_CURRENCY = create_choice("EUR", "USD", "GBP", "CHF", "SEK", "NOK", "PLN", "JPY", "CZK", "DKK")
_MONEY = create_record(amount=NUMBER, currency=_CURRENCY)
_POINT = create_tuple(NUMBER, NUMBER)
_ADDRESS = create_record(street=TEXT, city=WORD, floor=create_optional(INTEGER, 0.2))

TUNED_SHAPES = {
    "order": create_record(
        id=UUID,
        created_at=DATE_TIME,
        total=_MONEY,
        coupon=create_nullable(WORD, 0.8),
        customer=create_record(email=EMAIL, address=create_optional(_ADDRESS, 0.7)),
        items=create_list(create_record(sku=SKU, quantity=INTEGER, price=NUMBER), 1),
    ),
    "payment": create_union(
        "method",
        {
            "card": {"last4": WORD, "expires": DATE},
            "transfer": {"iban": WORD, "reference": create_optional(TEXT, 0.5)},
            "wallet": {"account": EMAIL},
        },
        id=UUID,
        total=_MONEY,
    ),
    "inventory": create_record(
        warehouse=WORD,
        stock=create_map(SKU, create_record(count=INTEGER, reserved=BOOLEAN)),
        prices=create_map(_CURRENCY, NUMBER),
    ),
    "task": create_tuple(
        create_tuple(INTEGER, EMAIL),
        create_record(retry=BOOLEAN, eta=create_nullable(DATE_TIME, 0.5)),
    ),
}

HELD_OUT_SHAPES = {
    "shipment": create_record(
        number=WORD,
        origin=_ADDRESS,
        route=create_list(_POINT, 2, 6),
        delivered_at=create_nullable(DATE_TIME, 0.9),
        scans=create_list(
            create_union(
                "stage",
                {
                    "pickup": {"driver": INTEGER},
                    "hub": {"hub": WORD, "lane": create_optional(INTEGER, 0.6)},
                    "customs": {"duty": _MONEY},
                    "handover": {"signature": create_nullable(URI, 0.3)},
                },
                at=DATE_TIME,
            )
        ),
    ),
    "webhook": create_union(
        "event",
        {
            "user.created": {"data": create_record(id=UUID, email=EMAIL)},
            "user.deleted": {"data": create_record(id=UUID)},
            "invoice.paid": {"data": create_record(id=INTEGER, total=_MONEY, paid_on=DATE)},
            "invoice.failed": {"data": create_record(id=INTEGER, attempts=create_list(DATE_TIME))},
            "file.ready": {"data": create_record(id=WORD, url=URI, size=INTEGER)},
            "ping": {},
        },
        delivery=UUID,
        live=BOOLEAN,
    ),
    "telemetry": create_record(
        device=UUID,
        ip=IPV4,
        battery=create_nullable(NUMBER, 0.02),
        series=create_map(WORD, create_list(create_tuple(INTEGER, NUMBER), 1)),
        fault=create_optional(create_record(code=INTEGER, text=TEXT), 0.02),
    ),
    "audit": create_record(
        at=DATE_TIME,
        actor=create_union(
            "kind", {"user": {"id": INTEGER, "email": EMAIL}, "service": {"id": UUID}, "cron": {}}
        ),
        changes=create_list(
            create_union(
                "op",
                {"set": {"value": TEXT}, "increment": {"value": NUMBER}, "clear": {}},
                path=WORD,
            ),
            1,
        ),
        labels=create_map(WORD, TEXT),
    ),
    "order book": create_record(
        symbol=create_choice("BTC", "ETH", "SOL"),
        sequence=INTEGER,
        bids=create_list(create_tuple(NUMBER, NUMBER, INTEGER)),
        last_trade=create_nullable(create_tuple(DATE_TIME, NUMBER, BOOLEAN), 0.1),
    ),
    "product": create_record(
        sku=SKU,
        titles=create_map(create_choice("en", "de", "fr", "pt-BR", "es", "it", "nl"), TEXT),
        availability=create_map(DATE, INTEGER),
        variants=create_list(
            create_record(
                image=create_optional(URI, 0.4),
                weight=create_optional(NUMBER, 0.1),
                discount=create_optional(
                    create_record(percent=INTEGER, until=create_nullable(DATE, 0.3)), 0.05
                ),
            )
        ),
    ),
    "sparse profile": create_record(
        id=INTEGER,
        **{
            f"{prefix}_{name}": create_optional(shape, presence)
            for prefix, presence in (("main", 0.6), ("work", 0.1), ("legacy", 0.01))
            for name, shape in (
                ("email", EMAIL),
                ("since", DATE),
                ("score", NUMBER),
                ("visits", INTEGER),
                ("note", create_nullable(TEXT, 0.2)),
            )
        },
    ),
    "chat": create_union(
        "code",
        {
            0: {"text": TEXT, "mentions": create_list(UUID)},
            1: {"image": URI, "size": create_tuple(INTEGER, INTEGER)},
            2: {"position": _POINT},
            7: {"votes": create_map(UUID, BOOLEAN), "closes": DATE_TIME},
        },
        room=UUID,
        reply_to=create_optional(UUID, 0.3),
    ),
    "long tail": create_union(
        "type",
        {
            f"{noun}.{verb}": {noun: UUID, verb: shape}
            for noun in ("cart", "order", "refund", "review", "ticket", "voucher")
            for verb, shape in (
                ("opened", DATE_TIME),
                ("priced", NUMBER),
                ("counted", INTEGER),
                ("noted", TEXT),
            )
        },
        sequence=INTEGER,
    ),
    "booking": create_record(
        guests=create_list(create_record(name=TEXT, born=create_optional(DATE, 0.5)), 1, 3),
        item=create_union(
            "product",
            {
                "hotel": {"nights": INTEGER, "rooms": create_map(SKU, _MONEY)},
                "flight": {"legs": create_list(create_tuple(WORD, WORD, DATE_TIME), 1, 3)},
                "car": {"cover": create_union("type", {"basic": {}, "full": {"excess": NUMBER}})},
            },
        ),
        cancelled=create_nullable(create_record(at=DATE_TIME, fee=_MONEY), 0.95),
    ),
}
