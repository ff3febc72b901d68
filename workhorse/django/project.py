"""Importing this sets the project up for running jobs. Worker processes get it as their `--app`."""

import importlib
import logging
import os
import sys

import django
from django.apps import apps
from django.conf import settings

from workhorse.django import libraries
from workhorse.django.application import app
from workhorse.model.settings_files import DJANGO_PATH

__all__ = ["app"]

# Links are resolved, so that an old worker's late imports stay in its release after a deploy switches one.
_folders = [os.path.realpath(one) for one in os.environ.get(DJANGO_PATH, "").split(os.pathsep) if one]
sys.path += [one for one in _folders if one not in sys.path]
if not apps.ready:
    django.setup()
if urls := getattr(settings, "ROOT_URLCONF", None):
    importlib.import_module(urls)  # This finds the tasks that are defined beside views.
for _log in map(logging.getLogger, libraries.NAMES):
    if not _log.level:
        _log.setLevel(logging.WARNING)  # The worker logs each job itself, and would store these lines with every one.
