//! An S3 server and unreliable proxies, on loopback.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use s3s::auth::SimpleAuth;
use s3s::service::S3ServiceBuilder;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

pub const KEY: &str = "TESTKEYID";
pub const SECRET: &str = "test-secret-value";

/// Serves each connection on a task of the current runtime, given its number.
async fn serve<F: Future<Output: Send> + Send + 'static>(
    handle: impl Fn(usize, TcpStream) -> F + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        for number in 0.. {
            let (socket, _) = listener.accept().await.unwrap();
            tokio::spawn(handle(number, socket));
        }
    });
    address
}

/// Serves the folders in `root` as buckets, to anyone if they are `public`.
pub async fn s3(root: &Path, public: bool) -> SocketAddr {
    let mut builder = S3ServiceBuilder::new(s3s_fs::FileSystem::new(root).unwrap());
    if !public {
        builder.set_auth(SimpleAuth::from_single(KEY, SECRET));
    }
    let service = builder.build();
    serve(move |_, socket| {
        let service = service.clone();
        async move { Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(socket), service).await }
    })
    .await
}

/// What a proxy does to a request.
pub enum Fault {
    Status(&'static str),
    Reset,
    CutOff,
}

/// Spoils one request in five: with a 503, a reset or a reply that is cut off, in turn.
pub async fn unreliable(upstream: SocketAddr, phase: usize) -> SocketAddr {
    let fault = move |number: usize, _: &str| match (number + phase) % 15 {
        0 => Some(Fault::Status("503 Slow Down")),
        5 => Some(Fault::Reset),
        10 => Some(Fault::CutOff),
        _ => None,
    };
    proxy(upstream, fault).await
}

/// Chooses a fault for each request, by its number and its head.
pub async fn proxy(
    upstream: SocketAddr,
    fault: impl Fn(usize, &str) -> Option<Fault> + Clone + Send + 'static,
) -> SocketAddr {
    serve(move |number, client| {
        let fault = fault.clone();
        relay(upstream, client, move |head| fault(number, head))
    })
    .await
}

async fn relay(
    upstream: SocketAddr,
    client: TcpStream,
    fault: impl FnOnce(&str) -> Option<Fault>,
) -> std::io::Result<()> {
    let (mut client, mut head) = (BufReader::new(client), String::new());
    while client.read_line(&mut head).await? > 2 {}
    let length =
        head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
    let (fault, mut body) = (fault(&head), vec![0; length]);
    client.read_exact(&mut body).await?;
    match fault {
        Some(Fault::Status(status)) => {
            let reply = format!("HTTP/1.1 {status}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
            return client.write_all(reply.as_bytes()).await;
        }
        Some(Fault::Reset) => return client.get_ref().set_zero_linger(),
        _ => {}
    }
    // One request a connection, so that each has its turn.
    let mut server = TcpStream::connect(upstream).await?;
    server.write_all(head.replacen("\r\n", "\r\nconnection: close\r\n", 1).as_bytes()).await?;
    server.write_all(&body).await?;
    let mut reply = Vec::new();
    server.read_to_end(&mut reply).await?;
    client.write_all(&reply[..if fault.is_some() { reply.len() * 3 / 4 } else { reply.len() }]).await
}

/// Passes bytes on and counts them. Past its budget it holds them, as a dead link would.
pub struct Relay {
    pub address: SocketAddr,
    pub bytes: Arc<AtomicUsize>,
    budget: Arc<AtomicUsize>,
}

impl Relay {
    pub async fn to(upstream: SocketAddr, budget: usize) -> Self {
        let (bytes, budget) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(budget)));
        let counters = (Arc::clone(&bytes), Arc::clone(&budget));
        let connect = move |_, client: TcpStream| {
            let (bytes, budget) = counters.clone();
            async move {
                let (client, server) =
                    (client.into_split(), TcpStream::connect(upstream).await?.into_split());
                let pump = async |mut from: OwnedReadHalf, mut to: OwnedWriteHalf| {
                    let mut buffer = vec![0; 1 << 14];
                    while let length @ 1.. = from.read(&mut buffer).await? {
                        let passed = bytes.fetch_add(length, Relaxed) + length;
                        while passed > budget.load(Relaxed) {
                            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
                        }
                        to.write_all(&buffer[..length]).await?;
                    }
                    std::io::Result::Ok(())
                };
                tokio::try_join!(pump(client.0, server.1), pump(server.0, client.1))
            }
        };
        Self { address: serve(connect).await, bytes, budget }
    }

    pub fn stall(&self) {
        self.budget.store(0, Relaxed);
    }

    pub fn resume(&self) {
        self.budget.store(usize::MAX, Relaxed);
    }

    pub fn is_stalled(&self) -> bool {
        self.bytes.load(Relaxed) > self.budget.load(Relaxed)
    }
}
