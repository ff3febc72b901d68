"""The statements of a schedule that runs at each boot."""

from workhorse.model.options import JobOptions
from workhorse.schedules import declared_schedules, schedule_rows
from workhorse.schedules.declaration import declare


def boot_a_host(tour):
    declared = {"at-boot": declare("at-boot", "{}", JobOptions(), {"cron": "@reboot"})}
    tour.store.write(lambda conn: schedule_rows.declare(conn, declared, rewrite=True))
    for _ in range(2):
        tour.store.write(declared_schedules.fire_at_boot, "at-boot", "host", "first boot", None)
    [job] = tour.app.jobs.list(schedule="at-boot")
    tour.app.jobs.cancel(job.id)
