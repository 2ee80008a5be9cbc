//! An S3 server and an unreliable proxy, on loopback.

use std::net::SocketAddr;
use std::path::Path;

use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use s3s::auth::SimpleAuth;
use s3s::service::S3ServiceBuilder;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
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

/// Spoils one request in five: with a 503, a reset or a reply that is cut off, in turn.
pub async fn unreliable(upstream: SocketAddr, phase: usize) -> SocketAddr {
    serve(move |number, client| relay(upstream, (number + phase) % 15, client)).await
}

async fn relay(upstream: SocketAddr, turn: usize, client: TcpStream) -> std::io::Result<()> {
    let (mut client, mut head) = (BufReader::new(client), String::new());
    while client.read_line(&mut head).await? > 2 {}
    match turn {
        0 => {
            return client
                .write_all(b"HTTP/1.1 503 Slow Down\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
                .await;
        }
        5 => return client.get_ref().set_zero_linger(),
        _ => {}
    }
    // One request a connection, so that each has its turn.
    let mut server = TcpStream::connect(upstream).await?;
    server.write_all(head.replacen("\r\n", "\r\nconnection: close\r\n", 1).as_bytes()).await?;
    let length =
        head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
    tokio::io::copy(&mut (&mut client).take(length), &mut server).await?;
    let mut reply = Vec::new();
    server.read_to_end(&mut reply).await?;
    client.write_all(&reply[..if turn == 10 { reply.len() * 3 / 4 } else { reply.len() }]).await
}
