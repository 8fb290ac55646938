"""Calls the API in this process, with a token."""

import json

from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client

from console.accounts.roles import Role
from console.accounts.services import add_user
from console.jobs.services import execute, find_job
from console.tokens.services import make_token


class Api:
    def __init__(self, role=Role.ADMIN, user=None):
        self.user = user or add_user(f"{role}-user", role=role, password=None)
        self.token, self.secret = make_token(self.user, "tests", role=role, days=1)
        self.client = Client(headers={"Authorization": f"Bearer {self.secret}"})

    def send(self, line, body=None, *, key=None, form=None):
        method, path = line.split(" ", 1)
        path, headers = f"/api/v1{path}", {"Idempotency-Key": key} if key else {}
        if form is not None:
            return self.client.post(path, form, headers=headers)
        content = "" if body is None else json.dumps(body)
        return self.client.generic(method, path, content, "application/json", headers=headers)

    def __call__(self, line, body=None, **options):
        response = self.send(line, body, **options)
        assert response.status_code < 300, response.content
        return response.json() if response.content else None

    def refusal(self, line, body=None, **options):
        """The status, and the field that is blamed."""
        response = self.send(line, body, **options)
        assert set(response.json()["error"]) == {"code", "message", "field"}
        return response.status_code, response.json()["error"]["field"]

    def finished(self, line, body=None):
        """Starts a job, and stands in for the worker."""
        started = self(line, body)
        assert execute(find_job(started["job"]))
        return started

    def command(self, *arguments, files=None, variables=None, key=None):
        command = {"arguments": arguments, "file_names": list(files or {}), "variables": variables or {}}
        uploads = [SimpleUploadedFile("file", data) for data in (files or {}).values()]
        return self.send("POST /commands", form={"command": json.dumps(command), "files": uploads}, key=key)
