import pytest

from tensorferry.storage import redact


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("at 'https://h/it's?sig=s&x=1' now", None, "at 'https://h/it's' now"),
        ("sftp://me:word@host/p", None, "sftp://host/p"),
        ("https://token@host/p", None, "https://host/p"),
        ("abfs://container@account/p", None, "abfs://container@account/p"),
        ("bad hunter2", {"client_kwargs": {"aws_secret_access_key": "hunter2"}}, "bad ***"),
        ("bad a2V5==", {"connection_string": "AccountName=n;AccountKey=a2V5==;"}, "bad ***"),
        ("bad t0ken", {"headers": {"Authorization": "Bearer t0ken"}}, "bad ***"),
        ("anonymous caller", {"token": "anon"}, "anonymous caller"),
    ],
)
def test_secrets_go_and_the_rest_stays(text, options, expected):
    assert redact(text, options) == expected


def test_the_environments_secrets_go_too(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "from-the-environment")
    assert redact("token from-the-environment expired") == "token *** expired"
