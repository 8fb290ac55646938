from console.celery import app
from console.workloads.files import forget_unused_files


@app.task
def forget_unused() -> None:
    forget_unused_files()
