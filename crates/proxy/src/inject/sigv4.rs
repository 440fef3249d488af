//! AWS requests. The worker signs with placeholder keys, and is signed for anew with the real ones.

use super::{presentation::without_parameters, sigv2};
use aws_credential_types::Credentials;
use aws_sigv4::{
    http_request::{
        PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
        UriPathNormalizationMode, sign,
    },
    sign::v4,
};
use egress_ipc::Value;
use egress_policy::{Reason, Refusal, query_pairs};
use http::{HeaderValue, header::AUTHORIZATION, request::Parts};
use std::{borrow::Cow, sync::Arc, time::SystemTime};

const CONTENT_HASH: &str = "x-amz-content-sha256";
const UNSIGNED: &str = "UNSIGNED-PAYLOAD";

/// They sign the path as it is sent, and state the body's hash in a header.
const S3: [&str; 4] = ["s3", "s3-object-lambda", "s3-outposts", "s3express"];

const SIGNATURE_PARAMETERS: [&str; 7] = [
    "X-Amz-Algorithm",
    "X-Amz-Credential",
    "X-Amz-Date",
    "X-Amz-Expires",
    "X-Amz-Security-Token",
    "X-Amz-Signature",
    "X-Amz-SignedHeaders",
];

/// All else that STS does is to issue credentials.
const HARMLESS_IN_STS: [&str; 3] =
    ["DecodeAuthorizationMessage", "GetAccessKeyInfo", "GetCallerIdentity"];

/// Operations that answer with a credential, by name or by the last segment of their path.
const MINTING: &[&str] = &[
    "CreateAccessKey",
    "CreateBucketAccessKey",
    "CreateLoginProfile",
    "CreateServiceSpecificCredential",
    "GetAccessToken",
    "GetAuthorizationToken",
    "GetClusterCredentials",
    "GetClusterCredentialsWithIAM",
    "GetCredentials",
    "GetCredentialsForIdentity",
    "GetInstanceAccessDetails",
    "GetOpenIdTokenForDeveloperIdentity",
    "PollForJobs",
    "RequestUploadCredentials",
    "ResetServiceSpecificCredential",
    "UpdateLoginProfile",
    "assume-role-for-pod-identity",
    "authorization-token",
];

/// What the worker's own signature says.
pub enum Claim {
    V2(sigv2::Claim),
    V4(Scope),
}

/// It is not verified: the placeholder is the proof.
pub struct Scope {
    region: String,
    service: String,
    /// In lower case, with semicolons between them.
    signed_headers: String,
}

pub struct Signing {
    claim: Claim,
    value: Arc<Value>,
}

impl Claim {
    /// In the `Authorization` header, or in a presigned URL.
    pub fn find(head: &Parts, key_id: &str, secret: &str) -> Option<Self> {
        let older = || sigv2::Claim::find(head, key_id, secret).map(Self::V2);
        Scope::find(head, key_id).map(Self::V4).or_else(older)
    }

    fn service(&self) -> &str {
        match self {
            Self::V2(_) => "s3",
            Self::V4(scope) => &scope.service,
        }
    }
}

impl Scope {
    fn find(head: &Parts, key_id: &str) -> Option<Self> {
        let parameter =
            |wanted| query_pairs(&head.uri).find(|(name, _)| name == wanted).map(|pair| pair.1);
        let (scope, signed_headers): (Cow<str>, Cow<str>) = match head.headers.get(AUTHORIZATION) {
            Some(header) => {
                let fields = header.to_str().ok()?.strip_prefix("AWS4-HMAC-SHA256 ")?;
                let field =
                    |name| fields.split(',').find_map(|field| field.trim().strip_prefix(name));
                (field("Credential=")?.into(), field("SignedHeaders=")?.into())
            }
            None => (parameter("X-Amz-Credential")?, parameter("X-Amz-SignedHeaders")?),
        };
        let is_word = |word: &str| {
            word.len() <= 64
                && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        match scope.split('/').collect::<Vec<_>>()[..] {
            [id, _, region, service, "aws4_request"]
                if id == key_id && is_word(region) && is_word(service) =>
            {
                let signed_headers = signed_headers.to_ascii_lowercase();
                Some(Self { region: region.into(), service: service.into(), signed_headers })
            }
            _ => None,
        }
    }
}

/// Refuses a request that was signed with the placeholder `key_id` and has no [`Claim`]. The
/// origin would only say that it does not know the key.
pub fn refuse_other_signatures(head: &Parts, key_id: &str) -> Result<(), Refusal> {
    let header = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let in_header = header.is_some_and(|value| value.starts_with("AWS") && value.contains(key_id));
    let in_query = query_pairs(&head.uri).any(|(name, value)| {
        matches!(&*name, "AWSAccessKeyId" | "X-Amz-Credential") && value.starts_with(key_id)
    });
    if in_header || in_query {
        return Err(Reason::ProtocolNotAllowed.because(
            "This signature cannot be made anew. It is SigV4A, or SigV2 outside S3, or it does not \
             match the request. Send the headers that were signed, or set the client's signature \
             version to `s3v4` or `v4` and use an endpoint of one region.",
        ));
    }
    Ok(())
}

impl Signing {
    pub fn new(claim: Claim, value: Arc<Value>) -> Self {
        Self { claim, value }
    }

    /// If not, [`Self::sign`] takes an empty one, and the body can stream.
    pub fn needs_body(&self) -> bool {
        !S3.contains(&self.claim.service())
    }

    pub fn sign(
        &self,
        head: &mut Parts,
        host: &HeaderValue,
        body: &[u8],
        now: SystemTime,
    ) -> Result<(), Refusal> {
        if self.mints(head, body) {
            return Err(Reason::TokenMinting.because(
                "This operation would turn the managed AWS key into other credentials. Call it \
                 outside the sandbox, as in a `command` source.",
            ));
        }
        if head
            .headers
            .get(CONTENT_HASH)
            .is_some_and(|hash| hash.as_bytes().starts_with(b"STREAMING-AWS4"))
        {
            return Err(Reason::ProtocolNotAllowed.because(
                "A body whose chunks are signed one by one cannot be signed anew. Turn off payload \
                 signing or chunked encoding in the client.",
            ));
        }
        let signed = match &self.claim {
            Claim::V2(claim) => claim.sign(head, &self.value, now),
            Claim::V4(scope) => self.replace_signature(scope, head, host, body, now),
        };
        signed.ok_or_else(|| {
            Reason::BadRequest.because("The request has a header or path that cannot be signed.")
        })
    }

    fn mints(&self, head: &Parts, body: &[u8]) -> bool {
        let service = self.claim.service();
        if !self.needs_body() {
            let path = percent_encoding::percent_decode_str(head.uri.path()).decode_utf8_lossy();
            return query_pairs(&head.uri).any(|(name, _)| name == "session")
                || path.contains("/accessgrantsinstance/dataaccess");
        }
        let pairs = query_pairs(&head.uri).chain(form_urlencoded::parse(body));
        let actions =
            pairs.filter(|(name, _)| name.eq_ignore_ascii_case("action")).map(|pair| pair.1);
        let targets = head
            .headers
            .get_all("x-amz-target")
            .into_iter()
            .map(|target| String::from_utf8_lossy(target.as_bytes()));
        let named: Vec<_> = actions.chain(targets).collect();
        let is_among = |operation: &str, list: &[&str]| {
            let last =
                operation.trim_end_matches('/').rsplit(['.', '/']).next().unwrap_or_default();
            list.iter().any(|known| known.eq_ignore_ascii_case(last.trim()))
        };
        let path = percent_encoding::percent_decode_str(head.uri.path()).decode_utf8_lossy();
        match service {
            // The operation is somewhere that was not read, such as a compressed body.
            "sts" | "iam" if named.is_empty() => true,
            "sts" => !named.iter().all(|operation| is_among(operation, &HARMLESS_IN_STS)),
            _ => named.iter().chain([&path]).any(|operation| is_among(operation, MINTING)),
        }
    }

    fn replace_signature(
        &self,
        Scope { region, service, signed_headers }: &Scope,
        head: &mut Parts,
        host: &HeaderValue,
        body: &[u8],
        now: SystemTime,
    ) -> Option<()> {
        let aws = self.value.aws.as_ref()?;
        for own in ["authorization", "x-amz-date", "x-amz-security-token"] {
            head.headers.remove(own);
        }
        head.uri = without_parameters(&head.uri, |name| {
            SIGNATURE_PARAMETERS.iter().any(|known| known.eq_ignore_ascii_case(name))
        })?;
        let mut settings = SigningSettings::default();
        if !self.needs_body() {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
            head.headers.entry(CONTENT_HASH).or_insert(HeaderValue::from_static(UNSIGNED));
        }
        let payload = match head.headers.get(CONTENT_HASH) {
            Some(stated) => SignableBody::Precomputed(stated.to_str().ok()?.into()),
            None => SignableBody::Bytes(body),
        };
        let is_signed = |name: &str| {
            name != "host"
                && (name.starts_with("x-amz-") || signed_headers.split(';').any(|own| own == name))
        };
        let headers = head.headers.iter().map(|(name, value)| (name.as_str(), value));
        let headers = headers.filter(|(name, _)| is_signed(name)).chain([("host", host)]);
        let headers: Vec<_> = headers
            .map(|(name, value)| Some((name, str::from_utf8(value.as_bytes()).ok()?)))
            .collect::<Option<_>>()?;
        let url = format!("https://{}{}", host.to_str().ok()?, head.uri.path_and_query()?);
        let request =
            SignableRequest::new(head.method.as_str(), url, headers.into_iter(), payload).ok()?;
        let session_token = aws.session_token.as_ref().map(|token| token.expose().into());
        let identity = Credentials::new(
            aws.key_id.expose(),
            self.value.secret.expose(),
            session_token,
            None,
            "egress",
        )
        .into();
        let parameters =
            v4::SigningParams::builder().identity(&identity).region(region).name(service);
        let parameters = parameters.time(now).settings(settings).build().ok()?.into();
        let (instructions, _) = sign(request, &parameters).ok()?.into_parts();
        for (name, value) in instructions.headers() {
            let mut value = HeaderValue::from_str(value).ok()?;
            value.set_sensitive(true);
            head.headers.insert(http::HeaderName::try_from(name).ok()?, value);
        }
        Some(())
    }
}
