"""What the jobs do. It is the same code under every system, and BENCH_SHAPE says which part runs.

Each job appends the time of its end to the file `ends`, so no system is asked how fast it was.
"""

import logging
import os
import struct
import time

SHAPE, POSTGRES, REDIS = (os.environ[f"BENCH_{name}"] for name in ("SHAPE", "POSTGRES", "REDIS"))

log = logging.getLogger("shop")
_ends = os.open("ends", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)

if SHAPE in ("insert", "session"):  # The other shapes do not load the ORM, as it would hide the systems' own memory.
    from sqlalchemy import create_engine
    from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

    class Base(DeclarativeBase):
        pass

    class Receipt(Base):
        __tablename__ = "receipts"
        id: Mapped[int] = mapped_column(primary_key=True)
        order_id: Mapped[int]

    # Nothing connects before a job runs, so a system that forks its workers shares no connection.
    Session = sessionmaker(create_engine(POSTGRES, pool_size=20))


def perform(order, job_session=None):
    """`job_session` returns the session that the system gives to its jobs."""
    if SHAPE == "insert":
        log.info("order %s is paid", order)
        with Session.begin() as session:
            session.add(Receipt(order_id=order))
    elif SHAPE == "session":
        log.info("order %s is paid", order)
        job_session().add(Receipt(order_id=order))
    elif SHAPE == "compute":  # About 2 ms of Python, as a template takes.
        sum(len(str(number)) for number in range(30_000))
    elif SHAPE == "wait":  # As for the answer of somebody's API.
        time.sleep(0.1)
    os.write(_ends, struct.pack("d", time.monotonic()))
    if SHAPE == "fail":
        raise ValueError(f"order {order} is unknown")
