import pytest

from tensorferry.errors import UsageError
from tensorferry.storage import connect


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("ftp://user:SEC/RET@127.0.0.1/x", "ftp://127.0.0.1/x"),
        ("ftp://user:SEC@RET@127.0.0.1/x", "ftp://127.0.0.1/x"),
        ("webdav://127.0.0.1/x?token=SECRET", "webdav://127.0.0.1/x"),
        ("sftp://127.0.0.1:22/a@b/why?", "sftp://127.0.0.1:22/a@b/why?"),
    ],
)
def test_a_url_loses_its_secrets_and_nothing_else(given, kept):
    assert connect(given).url == kept


@pytest.mark.parametrize(
    "url", ["s3://b/m?X-Amz-Signature=SECRET", "gs://b/m?a=1&Signature=SECRET"]
)
def test_a_signed_bucket_url_is_refused_without_being_repeated(url):
    with pytest.raises(UsageError) as refusal:
        connect(url)
    assert "SECRET" not in str(refusal.value)
