"""An ordinary Celery application. The tests run it under Celery's own worker, and under Workhorse."""
