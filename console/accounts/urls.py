from django.contrib.auth.views import LoginView, LogoutView
from django.urls import path

from console.accounts import views

urlpatterns = [
    path("login/", LoginView.as_view(template_name="accounts/login.html"), name="login"),
    path("login/<int:user_id>/<slug:token>/", views.login_link, name="login-link"),
    path("logout/", LogoutView.as_view(), name="logout"),
]
