// Checks the kernels on seeded random cases without torch, so that it can run under an emulator: `check CASES`.
// The references are scalar code in double precision, written from the layouts that the kernels' interfaces describe.
#include "check_attention.h"
#include "check_experts.h"
#include "check_linear.h"
#include "check_recurrent.h"

int main(int, char** arguments) {
  void (*const other_checks[])() = {check_attention, check_delta_net, check_attention, check_short_convolution};
  const int cases = atoi(arguments[1]);
  for (int index = 0; index < cases; ++index) {
    if (index % 3 == 0) {
      other_checks[index / 3 % std::size(other_checks)]();
    } else if (index % 12 == 1) {
      check_experts();
    } else {
      check_linear();
    }
  }
  puts(chosen_kernels().name);
}
