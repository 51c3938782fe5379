// One of the CUDA kernel's programs, built for a CPU. The macros PROGRAM and FUNCTION name it.
#include "cuda_device.h"
#include PROGRAM

template <unsigned long... Indices>
struct Caller {
  template <class... Arguments>
  static void call(void (*kernel)(Arguments...), void** places) {
    if constexpr (sizeof...(Indices) < sizeof...(Arguments)) {
      Caller<Indices..., sizeof...(Indices)>::call(kernel, places);
    } else {
      kernel(*static_cast<Arguments*>(places[Indices])...);
    }
  }
};

void run_thread(void** places) {
  Caller<>::call(FUNCTION, places);
  // A thread that ended without the wait would let the next launch overtake the earlier one.
  REQUIRE(self->has_waited == bool{DEPENDENT});
  REQUIRE(self->copies_landed == self->copies_started && self->products_ended == self->products_started);
}
