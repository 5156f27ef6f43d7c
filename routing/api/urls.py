"""URL patterns of the routing API."""

from django.urls import path

from routing.api import heartbeat, reach, register, statistics

urlpatterns = [
    path("endpoints/<str:agent_id>/heartbeat", heartbeat.HeartbeatView.as_view()),
    path("reach", reach.ReachView.as_view()),
    path("register", register.RegisterView.as_view()),
    path("statistics", statistics.StatisticsView.as_view()),
]
