//! An unmodified boto3, against a server that verifies signatures with botocore's own signer.

use crate::{python, python_server};
use egress_lab::{CANARY, Lab, Running, address};
use serde_json::json;

const KEY_ID: &str = "ASIAREALKEYID0000001";
const SESSION: &str = "session-token-of-the-real-key";
const CONFIG: &str = "[credentials.AWS_ACCESS_KEY_ID]\nhosts = ['aws.test']\nwrite = true\n";

const SERVER: &str = r#"
import hashlib, http.server, io, re, urllib.parse
from botocore import auth, awsrequest, credentials
real = credentials.Credentials("ASIAREALKEYID0000001", open("/etc/egress/secret").read())
objects = {}
def unchunk(stream):
    data = b""
    while size := int(stream.readline().split(b";")[0], 16):
        data += stream.read(size)
        stream.readline()
    while stream.readline().strip():
        pass
    return data
class Aws(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def log_message(self, *_): pass
    def verifies_v2(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        for name in query:
            if name.startswith("x-amz-") and name not in self.headers:
                self.headers[name] = query[name]
        login = self.headers["authorization"] or f"AWS {query.get('AWSAccessKeyId')}:{query.get('Signature')}"
        assert "Expires" in query or self.headers["date"].endswith(" GMT")
        signer = auth.HmacV1Auth(real)
        signer._get_date = lambda date=query.get("Expires") or self.headers["date"]: date
        text = signer.canonical_string(self.command, url, self.headers, auth_path=self.bucket() + url.path)
        return (login == f"AWS {real.access_key}:{signer.sign_string(text)}"
            and self.headers["x-amz-security-token"] == "session-token-of-the-real-key")
    def bucket(self):
        return "/" + self.headers["host"].split(".s3.")[0] if ".s3." in self.headers["host"] else ""
    def verifies(self, body):
        if not self.headers.get("authorization", "").startswith("AWS4"):
            return self.verifies_v2()
        key_id, region, service, names, signature = re.fullmatch(
            r"AWS4-HMAC-SHA256 Credential=(\w+)/\d+/(.+)/(.+)/aws4_request, SignedHeaders=(.+), Signature=(\w+)",
            self.headers["authorization"]).groups()
        names = names.split(";")
        request = awsrequest.AWSRequest(self.command, "https://" + self.headers["host"] + self.path, {name: self.headers[name] for name in names}, body)
        request.context["timestamp"] = self.headers["x-amz-date"]
        signer = (auth.S3SigV4Auth if service == "s3" else auth.SigV4Auth)(real, service, region)
        expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        unsigned = [name for name in self.headers if name.lower().startswith("x-amz-") and name.lower() not in names]
        stated = self.headers.get("x-amz-content-sha256", "")
        return ((key_id, signature, unsigned) == (real.access_key, expected, []) and "host" in names
            and self.headers["x-amz-security-token"] == "session-token-of-the-real-key"
            and (len(stated) != 64 or stated == hashlib.sha256(body).hexdigest()))
    def answer(self):
        chunked = self.headers["transfer-encoding"]
        body = unchunk(self.rfile) if chunked else self.rfile.read(int(self.headers["content-length"] or 0))
        path, query = self.path.split("?")[0], dict(urllib.parse.parse_qsl(self.path.partition("?")[2], True))
        status, text = 200, b""
        if not self.verifies(body):
            status, text = 403, b"<Error><Code>SignatureDoesNotMatch</Code></Error>"
        elif "uploads" in query:
            text = b"<R><UploadId>1</UploadId></R>"
        elif self.command == "PUT":
            framed = "aws-chunked" in self.headers.get("content-encoding", "")
            objects[path, int(query.get("partNumber", 0))] = unchunk(io.BytesIO(body)) if framed else body
        elif "uploadId" in query:
            text = b"<R/>"
        elif b"GetCallerIdentity" in body:
            text = b"<R><GetCallerIdentityResult><Account>1234</Account></GetCallerIdentityResult></R>"
        elif self.command == "POST":
            text = b'{"TableNames": ["one"]}'
        else:
            text = b"".join(data for (name, _), data in sorted(objects.items()) if name == path)
            text += query.get("response-content-type", "").encode()
        self.send_response(status)
        self.send_header("content-length", len(text))
        self.send_header("etag", '"1"')
        self.end_headers()
        self.wfile.write(text)
    do_GET = do_PUT = do_POST = answer
server = http.server.ThreadingHTTPServer(("203.0.113.20", 443), Aws)
server.handle_error = lambda *_: None
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/srv/pki/aws.test.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
print("up")
server.serve_forever()
"#;

const CLIENT: &str = r#"
import boto3, botocore, io, urllib.request
def client(service, **keys):
    settings = botocore.config.Config(retries={"total_max_attempts": 1})
    return boto3.client(service, "eu-west-1", endpoint_url="https://aws.test", config=settings, **keys)
def refused(call):
    try:
        call()
    except botocore.exceptions.ClientError as error:
        print(error.response["ResponseMetadata"]["HTTPHeaders"].get("egress-reason") or error.response["Error"]["Code"])
    except botocore.parsers.ResponseParserError as error:
        print(str(error).split("(")[2].split(")")[0])
"#;

fn lab_with_aws(config: &str) -> (Lab, Running) {
    let lab = Lab::new();
    let names = [
        "aws.test",
        "mine.s3.amazonaws.com",
        "mine.s3.eu-west-1.amazonaws.com",
        "theirs.s3.amazonaws.com",
    ];
    let leaf = lab.pki.issue_for_all(&names);
    lab.write("/srv/pki/aws.test.pem", leaf.cert.pem() + &leaf.signing_key.serialize_pem());
    for name in names {
        lab.resolver.point(name, address::SPARE);
    }
    lab.write("/etc/egress/secret", CANARY);
    lab.configure(&format!("{CONFIG}{config}"));
    let server = python_server(&lab, SERVER);
    (lab, server)
}

#[test]
fn boto3_works_with_placeholder_keys() {
    let (lab, _server) = lab_with_aws("");
    let script = r#"
print(os.environ.get("AWS_SESSION_TOKEN"), "REAL" in os.environ["AWS_ACCESS_KEY_ID"])
s3, small, large = client("s3"), os.urandom(3 << 20), os.urandom(20 << 20)
odd = "a b/../c+d//é%20~"
s3.put_object(Bucket="b", Key=odd, Body=small, Metadata={"note": "two  spaces"})
s3.upload_fileobj(io.BytesIO(large), "b", "large")
print(s3.get_object(Bucket="b", Key=odd)["Body"].read() == small)
# The proxy widens the range, which the signature covers.
assert s3.get_object(Bucket="b", Key=odd, Range="bytes=5-9")["Body"].read() == small
print(urllib.request.urlopen(s3.generate_presigned_url("get_object", {"Bucket": "b", "Key": "large", "ResponseContentType": "a/b; c=d"})).read() == large + b"a/b; c=d")
v4 = boto3.client("s3", "eu-central-1", endpoint_url="https://aws.test").generate_presigned_url("get_object", {"Bucket": "b", "Key": odd})
assert "X-Amz-Signature" in v4 and urllib.request.urlopen(v4).read() == small
print(client("sts").get_caller_identity()["Account"], client("dynamodb").list_tables()["TableNames"])
print(client("lambda").invoke(FunctionName="arn:aws:lambda:eu-west-1:123456789012:function:f", Payload=b"x" * 200000)["StatusCode"])
"#;
    (python(&lab, "", &format!("{CLIENT}{script}")).env("AWS_ACCESS_KEY_ID", KEY_ID))
        .env("AWS_SECRET_ACCESS_KEY", CANARY)
        .env("AWS_SESSION_TOKEN", SESSION)
        .prints("None False\nTrue\nTrue\n1234 ['one']\n200");
    lab.record(json!({"method": "PUT", "credential": "AWS_ACCESS_KEY_ID", "status": 200}));
}

#[test]
fn boto3s_default_presigned_urls_work_at_the_global_host() {
    let (lab, _server) = lab_with_aws("");
    lab.configure(&CONFIG.replace("aws.test", "mine.s3.eu-west-1.amazonaws.com"));
    let script = r#"
s3, key = boto3.client("s3", "eu-west-1"), "a b/c+d/é%20~"
def send(operation, method, data=None, headers={}, bucket="mine", **parameters):
    url = s3.generate_presigned_url(operation, {"Bucket": bucket, "Key": key, **parameters})
    assert url.startswith(f"https://{bucket}.s3.amazonaws.com/") and "AWSAccessKeyId=" in url, url
    try:
        print(urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method)).read().decode() or "done")
    except urllib.error.HTTPError as error:
        print(error.status)
text = {"Content-Type": "text/plain"}
send("put_object", "PUT", b"one", text, ContentType="text/plain", ACL="private", Metadata={"note": "a b"})
send("upload_part", "PUT", b"two", {"Content-Type": ""}, UploadId="1+/=", PartNumber=2)
send("get_object", "GET", ResponseContentType="a/b; c=d", VersionId="v 1")
send("put_object", "PUT", b"a type that was not signed", text)
older = boto3.client("s3", "eu-west-1", config=botocore.config.Config(signature_version="s3"))
print(older.get_object(Bucket="mine", Key=key)["Body"].read().decode())
send("put_object", "PUT", b"one", text, bucket="theirs", ContentType="text/plain")
"#;
    let with_keys = |command: egress_lab::Command| {
        (command.env("AWS_ACCESS_KEY_ID", KEY_ID).env("AWS_SECRET_ACCESS_KEY", CANARY))
            .env("AWS_SESSION_TOKEN", SESSION)
    };
    let (script, expected) =
        (format!("{CLIENT}{script}"), "done\ndone\nonetwoa/b; c=d\n403\nonetwo");
    with_keys(python(&lab, "", &script)).prints(&format!("{expected}\n403"));
    with_keys(crate::python_unconfined(&lab, &script)).prints(&format!("{expected}\ndone"));
    lab.record(json!({"host": "theirs.s3.amazonaws.com", "reason": "host-not-listed"}));
}

#[test]
fn no_key_is_minted_leaked_or_brought_along() {
    let (lab, _server) = lab_with_aws("source = { command = ['cat', 'process.json'] }");
    let process = json!({"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": CANARY, "SessionToken": SESSION});
    lab.write("/etc/egress/process.json", process.to_string());
    lab.write("known", CANARY);
    let script = r#"
print(client("sts").get_caller_identity()["Account"])
refused(client("sts").get_session_token)
refused(client("iam").create_access_key)
refused(client("ecr").get_authorization_token)
refused(lambda: client("codeartifact").get_authorization_token(domain="mine"))
# Across the border of two of botocore's chunks.
refused(lambda: client("s3").put_object(Bucket="b", Key="k", Body=b" " * ((1 << 20) - 9) + open("known", "rb").read()))
refused(lambda: client("s3").put_object(Bucket="b", Key="k", Body="session-token-of-the-real-key"))
theirs = client("s3", aws_access_key_id="AKIATHEIRS", aws_secret_access_key="theirs")
refused(lambda: theirs.put_object(Bucket="b", Key="k", Body="x"))
refused(lambda: theirs.get_object(Bucket="b", Key="k"))
"#;
    let expected = "token-minting\n".repeat(4)
        + "credential-leak\ncredential-leak\ncredential-required\nSignatureDoesNotMatch";
    python(&lab, "", &format!("{CLIENT}{script}")).prints(&format!("1234\n{expected}"));
}

#[test]
fn what_cannot_be_signed_anew_is_refused_with_its_fix_and_goes_nowhere() {
    let lab = Lab::new();
    lab.configure(&CONFIG.replace("aws.test", "api.test"));
    let script = r#"
        ask() { curl -s "$@" | grep -o 'signature version\|chunked encoding\|Put it in S3'; }
        v4() { echo "Authorization: AWS4-HMAC-SHA256 Credential=$AWS_ACCESS_KEY_ID/20300101/eu-west-1/$1/aws4_request, SignedHeaders=host, Signature=0"; }
        ask -H "Authorization: AWS $AWS_ACCESS_KEY_ID:c2ln" https://api.test/
        ask "https://api.test/?AWSAccessKeyId=$AWS_ACCESS_KEY_ID&Signature=c2ln"
        ask -d x -H "Authorization: AWS4-ECDSA-P256-SHA256 Credential=$AWS_ACCESS_KEY_ID/20300101/s3/aws4_request" https://api.test/
        printf '0\r\n\r\n' | ask --data-binary @- -H "$(v4 s3)" -H 'x-amz-content-sha256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD' https://api.test/
        head -c 33M /dev/zero | ask --data-binary @- -H "$(v4 lambda)" https://api.test/"#;
    (lab.run("", script).env("AWS_ACCESS_KEY_ID", KEY_ID).env("AWS_SECRET_ACCESS_KEY", CANARY))
        .prints(&("signature version\n".repeat(3) + "chunked encoding\nPut it in S3"));
    assert!(lab.origin.take().is_empty());
    assert_eq!(lab.decisions(json!({"kind": "http", "verdict": "deny"})), 5);
}
