//! The secret that a driver shows to its workers.

use datafusion::common::{config_datafusion_err, config_err};
use datafusion::error::Result;
use http::HeaderValue;
use http::header::AUTHORIZATION;
use subtle::ConstantTimeEq;
use tonic::service::Interceptor;
use tonic::{Request, Status};

const VARIABLE: &str = "KRONFUSION_TOKEN";
const SCHEME: &str = "Bearer ";

/// The secret that a driver shares with its workers. It is never printed.
#[derive(Debug, Clone)]
pub struct Token(HeaderValue);

impl Token {
    /// A token from text. White space around it, as a file of secrets leaves, is no part of it.
    pub fn new(secret: &str) -> Result<Self> {
        if secret.trim().is_empty() {
            return config_err!("workers need a token; set {VARIABLE} to the same secret at both ends");
        }
        let mut header = HeaderValue::try_from(format!("{SCHEME}{}", secret.trim()))
            .map_err(|_| config_datafusion_err!("{VARIABLE} must be one line of text"))?;
        header.set_sensitive(true);
        Ok(Self(header))
    }

    /// The token in `KRONFUSION_TOKEN`.
    pub fn from_env() -> Result<Self> {
        Self::new(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())
    }

    /// Fails if strangers, who can try without end, could guess it.
    pub(crate) fn check_length(&self) -> Result<()> {
        const SHORTEST: usize = 16;
        if self.0.len() < SCHEME.len() + SHORTEST {
            return config_err!(
                "beyond loopback, {VARIABLE} needs at least {SHORTEST} characters; try openssl rand -hex 32"
            );
        }
        Ok(())
    }

    pub(crate) fn sign<B>(&self, mut request: http::Request<B>) -> http::Request<B> {
        request.headers_mut().insert(AUTHORIZATION, self.0.clone());
        request
    }

    /// Turns away a request without this token, before its body is read.
    pub(crate) fn guard(self) -> impl Interceptor + Clone {
        move |request: Request<()>| match request.metadata().get(AUTHORIZATION.as_str()) {
            Some(shown) if shown.as_bytes().ct_eq(self.0.as_bytes()).into() => Ok(request),
            shown => Err(Status::unauthenticated(format!(
                "the token is {}; set {VARIABLE} to the worker's",
                if shown.is_some() { "wrong" } else { "missing" }
            ))),
        }
    }
}
