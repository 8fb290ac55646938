from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from console.core.security import POLICY


def browse(request: HttpRequest) -> HttpResponse:
    response = render(request, "api/docs.html")
    response["Content-Security-Policy"] = POLICY.replace("img-src 'self'", "img-src 'self' data:")  # Swagger's icons.
    return response
