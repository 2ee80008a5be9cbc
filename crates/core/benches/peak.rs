//! Prints the multiply-adds a second that all cores reach on numbers in registers.

use std::hint::black_box;
use std::time::Instant;

use pulp::{Arch, Simd, WithSimd};

struct Chains;

impl WithSimd for Chains {
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f64 {
        const STEPS: usize = 100_000_000;
        let (factor, mut sums) = (simd.splat_f64s(black_box(1e-9)), black_box([simd.splat_f64s(1.0); 12]));
        let start = Instant::now();
        for _ in 0..STEPS {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f64s(factor, factor, *sum);
            }
        }
        (STEPS * black_box(sums).len() * S::F64_LANES) as f64 / start.elapsed().as_secs_f64()
    }
}

fn main() {
    println!("{}", rayon::broadcast(|_| Arch::new().dispatch(Chains)).iter().sum::<f64>());
}
