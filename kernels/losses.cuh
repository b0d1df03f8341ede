// A stream's input, of any float type and stride, so that taking it needs no other launch.

enum Kind { FLOAT64, FLOAT32, FLOAT16, BFLOAT16 };

struct Losses {
    const void* first;  // null for a number from the host
    i64 stride;         // in bytes
    i64 kind;
    double number;

    DEVICE double operator[](i64 index) const {
        if (!first) return number;
        const char* at = (const char*)first + index * stride;
        if (kind == FLOAT64) return *(const double*)at;
        if (kind == FLOAT32) return to_double(*(const float*)at);
        return to_double(kind == FLOAT16 ? widen(*(const Half*)at) : widen(*(const BFloat16*)at));
    }
};
