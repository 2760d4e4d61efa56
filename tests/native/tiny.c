typedef float Wide __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
extern "C" void twice(Wide* values) { *values += *values; }
extern "C" int answer() { return 42; }
