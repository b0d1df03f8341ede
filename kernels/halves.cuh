// Stores that round as fastslope/_fused/cpu/halves.py does: noise is added below the last bit kept.

constexpr u32 NEAREST = 0x8000;

DEVICE u32 noise_key(double seed, double step, i64 array, int store) {
    u64 z = (u64)seed * 0xD1342543DE82EF95ull + (u64)step;
    z = z * 0x9E3779B97F4A7C15ull + (u64)(array * 256 + store);
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
    return (u32)(z >> 48);
}

DEVICE u32 noise_at(u32 key, i64 index) { return key ^ ((u32)index * 0x9E3779B9u >> 16); }

DEVICE void put(double& to, double value, u32) { to = value; }
DEVICE void put(float& to, float value, u32) { to = value; }

DEVICE void put(BFloat16& to, float value, u32 noise) {
    // Noise could carry a NaN's payload into its sign, and leave a zero.
    to.bits = (u16)((__float_as_uint(value) + (value == value ? noise : 0)) >> 16);
}

DEVICE void put(Half& to, float value, u32 noise) {
    constexpr float SMALLEST_NORMAL = 0x1p-14f;
    const float size = fabs(value);
    // Below the smallest normal, the spacing is that of the binade just above it.
    const bool small = size < SMALLEST_NORMAL;
    const u32 lifted = __float_as_uint(small ? size + SMALLEST_NORMAL : size);
    u32 bits = (lifted - ((127u - 15u + small) << 23) + (noise >> 3)) >> 13;
    if (size > 65504.0f) bits = size < 65520.0f ? 0x7BFF : 0x7C00;
    if (size != size) bits = 0x7E00;
    to.bits = (u16)(bits | ((__float_as_uint(value) >> 16) & 0x8000));
}
