from django.contrib import messages
from django.contrib.auth import login
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from console.accounts import services


@login_not_required
def login_link(request: HttpRequest, user_id: int, token: str) -> HttpResponse:
    if user := services.user_for_link(user_id, token):
        login(request, user)
    elif not request.user.is_authenticated:
        messages.error(request, "That link was used or has expired. Get a new one with: tailtuner login-link")
        return redirect("login")
    return redirect("home")
