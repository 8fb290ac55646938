"""Brings a database up to this release. A new one gets its tables in their final shape, which is much faster."""

from django.core.management import call_command
from django.core.management.sql import emit_post_migrate_signal
from django.db import connection
from django.db.migrations import Migration
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.operations.fields import FieldOperation
from django.db.migrations.operations.models import IndexOperation, ModelOperation
from django.db.migrations.state import ProjectState

from console.core.database.locks import setup_lock

# Their code changes only what an earlier release stored. A later one says so itself, with `elidable=True`.
_ONLY_FOR_OLD_DATA = {
    "accounts.0002_operators",
    "auth.0011_update_proxy_permissions",
    "contenttypes.0002_remove_content_type_name",
    "database.0002_widen_columns",
}


def migrate() -> None:
    with setup_lock():
        executor = MigrationExecutor(connection)
        if not executor.loader.applied_migrations:
            plan = [migration for migration, _ in executor.migration_plan(executor.loader.graph.leaf_nodes())]
            _apply_at_once(executor, at_once := _needing_no_steps(executor, plan))
            if at_once == plan:
                emit_post_migrate_signal(0, False, connection.alias)
                return
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)


def _needing_no_steps(executor: MigrationExecutor, plan: list[Migration]) -> list[Migration]:
    """Less those whose code or SQL has to run, and all that depend on them."""
    chosen: dict[tuple[str, str], Migration] = {}
    for migration in plan:
        key = (migration.app_label, migration.name)
        parents = executor.loader.graph.node_map[key].parents
        if _only_shapes_tables(migration) and all(parent.key in chosen for parent in parents):
            chosen[key] = migration
    return list(chosen.values())


def _only_shapes_tables(migration: Migration) -> bool:
    return str(migration) in _ONLY_FOR_OLD_DATA or all(
        operation.elidable or isinstance(operation, ModelOperation | FieldOperation | IndexOperation)
        for operation in migration.operations
    )


def _apply_at_once(executor: MigrationExecutor, migrations: list[Migration]) -> None:
    """Django builds the model classes again after each operation, which is where its time goes."""
    state = ProjectState(real_apps=executor.loader.unmigrated_apps)
    for migration in migrations:
        migration.mutate_state(state, preserve=False)
    executor.recorder.ensure_schema()
    with connection.schema_editor() as editor:  # One transaction, so a crash leaves the database new.
        for model in state.apps.get_models():
            if model._meta.can_migrate(connection) and model._meta.app_label not in state.real_apps:
                editor.create_model(model)
        for migration in migrations:
            for app_label, name in migration.replaces or [(migration.app_label, migration.name)]:
                executor.recorder.record_applied(app_label, name)
    executor.check_replacements()
