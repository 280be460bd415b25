from django.db import models


class Entry(models.Model):
    request = models.CharField(max_length=100)
    step = models.CharField(max_length=100)
