"""Workhorse in a Django project: `app` has its whole API, and `Backend` serves `django.tasks` and its backport."""

from workhorse.django.application import app
from workhorse.django.backend import Backend

__all__ = ["Backend", "app"]
