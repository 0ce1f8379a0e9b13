#![cfg_attr(fuzzing, no_main)]

deltafan_fuzz::program!(blocks);
