from benchmarks.real.work import POSTGRES, SHAPE, perform
from workhorse import Workhorse, current_job

app = Workhorse(POSTGRES)


@app.job
def plain(order: int) -> None:
    perform(order, lambda: current_job().session)


@app.job
async def coroutine(order: int) -> None:
    perform(order)


def fill(count):
    app.migrate()
    (coroutine if SHAPE == "async" else plain).enqueue_many({"order": order} for order in range(count))
