"""From Celery's signatures to a plan. What a run could not honour is refused here, before anything is stored."""
