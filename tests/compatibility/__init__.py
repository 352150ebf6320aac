"""Tests of the files and op signatures of earlier releases."""
