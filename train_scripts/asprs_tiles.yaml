# The training tiles of the built-in model. train_asprs.py writes them.
# kpconv/datasets/simulator/recipe.py says what each entry means. Lengths are in metres.
sources: [surveys/train/*.laz, aerial/train/*.laz]
pulses: 70000

towns: [bl_*, br_*, suburb_*, city_*]
lands:
  any: ["*"]
  dense: [bl_*, br_*, fr_f*, fr_l*, fr_m*, nl_c*, nl_f*, nl_g*, nl_p*, nl_street, nl_w*, no_*, nz_*, us_*, suburb_*, city_*]
  flat: [bl_*, fr_f*, fr_lowland*, fr_medit*, fr_sparse_c*, fr_sparse_farm*, fr_sparse_town, fr_sparse_village,
    fr_town*, nl_c*, nl_farmland, nl_gardens, nl_power*, nl_s*, nl_wetland, us_industry*, us_pine*, suburb_*, city_*]
  wooded: ["*forest*", us_woodland, nl_wetland, no_gorge, no_road_bridge, nz_steep_bush]
  streets: [bl_*, nl_canal_town, nl_gardens, us_industry*, us_pine*, suburb_*, fr_lowland*, nl_farmland, no_village_river]
  # With no water of its own, and gentle enough to hold some.
  lowland: [bl_*, fr_f*, fr_lowland*, fr_medit*, fr_town*, nl_farmland, nl_gardens, us_industry*,
    us_pine*, us_woodland, suburb_*]
  wild: [af_*, fr_farmland, fr_lowland*, fr_medit*, fr_mountain*, nl_farmland, no_gorge, nz_steep_bush, us_dry*,
    us_pine*, us_steep*, us_woodland]
  # Only these have cars, fences and low growth labelled in a town.
  fully_labelled: [suburb_*, city_*]
  gardens: [suburb_*, city_*, bl_*, nl_gardens, nl_street, fr_farmland, us_industry*]
  real_water: [nz_rocky_islet, nl_open_water, nl_power_line_1, us_river_bluffs_town]
  real_bridges: [no_road_bridge, no_village_river, nl_canal_town]
  real_rock: [nz_rocky_islet, no_gorge, af_*]
  real_wires: [nl_power_line_*]

rivers:
  no_road_bridge: {course: [[0, 76], [45, 68], [80, 60], [105, 72], [135, 106], [175, 105], [210, 130]], half_width: 22}
  no_village_river: {course: [[66, 210], [82, 160], [86, 115], [110, 92], [145, 80], [210, 45]], half_width: 22}
  no_gorge: {course: [[29, 140], [28, 105], [43, 70], [47, 35], [58, 0]], half_width: 10}
  # The river has no label. The course is that of a pond beside it, which is labelled ground.
  us_river_bluffs_town: {level: 0.90, course: [[680, 742], [755, 715]], half_width: 25}

stray_faults:
  add_dry_gaps: 0.12
  change_density: 0.12
  clip_to_corridor: 0.05
  give_wires_single_returns: 0.3
  misalign_strips: 0.015
  add_cloud: 0.01
  add_photon_noise: 0.01

kinds:
  # Real land, from other sensors.
  sparse: {count: 42, land: dense, density: [0.2, 3]}
  dense: {count: 45, land: dense, density: [6, 30]}
  again: {count: 156, land: fully_labelled, side: whole}
  real_water: {count: 16, land: real_water, side: 300, density: [0.5, 6]}
  real_bridges: {count: 15, land: real_bridges, side: 220, density: [0.5, 8]}
  real_rock: {count: 6, land: real_rock, side: 170, density: [0.7, 8]}
  real_wires: {count: 4, land: real_wires, side: 300, density: [0.7, 6]}

  # Edits drawn at random.
  rebuilt: {count: 96, land: any, edits: null, density: [0.15, 14]}
  simulated: {count: 12, land: simulated, edits: null, density: [0.3, 6]}

  # Buildings.
  large_halls: {count: 44, land: flat, edits: [add_large_hall, add_house, add_street_wires], side: 320}
  lone_large_halls: {count: 12, land: flat, edits: [level, add_large_hall], side: 290, density: [0.4, 12]}
  lone_halls: {count: 10, land: flat, edits: [level, add_hall], side: 200, density: [0.4, 12]}
  factories: {count: 100, land: flat, edits: [add_factory], side: 340, density: [0.8, 12]}
  mansards: {count: 8, land: streets, edits: [add_mansard_hall, add_mansard_hall, add_mansard_hall], side: 150, density: [1, 12]}
  high_rises: {count: 8, land: streets, edits: [add_high_rise, add_high_rise, add_high_rise], side: 170, density: [0.7, 10]}
  hill_villages: {count: 14, land: flat, edits: [add_house, add_house, add_house, add_hills, add_terraces], side: 240}
  sparse_hill_towns: {count: 40, land: streets, side: 340, density: [0.15, 3],
    edits: [add_hills, add_terraces, add_hall, add_house, add_house, add_house, add_house]}

  # Earthworks.
  quarries: {count: 18, land: flat, edits: [level, add_quarry], side: 160, density: [0.4, 12]}
  dense_quarries: {count: 8, land: flat, edits: [level, add_quarry], side: 110, density: [4, 12]}
  spoil_heaps: {count: 10, land: flat, edits: [add_quarry, add_heap, add_terraces], side: 260, density: [0.15, 12]}
  sparse_quarries: {count: 28, land: wooded, edits: [add_clearing, add_hills, add_quarry, add_terraces], side: 340, density: [0.15, 3]}
  bare_sparse_quarries: {count: 24, land: lowland, edits: [add_hills, add_quarry, add_quarry, add_terraces], side: 420, density: [0.12, 1]}
  pits: {count: 28, land: lowland, edits: [add_house, add_pits], side: 160, density: [0.6, 12]}
  bare_pits: {count: 6, land: flat, edits: [level, add_pits], side: 140, density: [1, 12]}
  cliffs: {count: 14, land: flat, edits: [add_cliff, add_house], side: 180}

  # Woods.
  thickets: {count: 36, land: wooded, edits: [close_canopy, add_undergrowth], side: 110, density: [3, 12]}
  wooded_hills: {count: 12, land: wooded, edits: [add_hills, add_undergrowth], side: 130, density: [1.5, 12]}
  wooded_cliffs: {count: 6, land: wooded, edits: [add_cliff, add_undergrowth, add_house], side: 130, density: [2, 12]}

  # Rock.
  sea_cliffs: {count: 32, land: wild, edits: [add_sea_cliff], side: 240, density: [0.7, 8]}
  islets: {count: 14, land: wild, edits: [add_islet], side: 190, density: [0.7, 8]}
  rock_faces: {count: 20, land: wild, edits: [add_rock_face], side: 150, density: [0.5, 12]}
  sparse_rock_faces: {count: 14, land: wild, edits: [add_rock_face, add_heap], side: 380, density: [0.12, 0.8]}
  outcrops: {count: 16, land: wild, edits: [add_outcrops, add_house, add_house], side: 170, density: [0.5, 10]}
  boulders: {count: 8, land: wild, edits: [add_boulders, add_hills], side: 110, density: [2, 12]}
  ridges: {count: 30, land: lowland, edits: [add_ridge], side: 130, density: [0.6, 14]}

  # Water, and dry land that is as level.
  seas: {count: 30, land: lowland, edits: [add_sea], side: 280, density: [0.6, 8]}
  rivers: {count: 26, land: lowland, edits: [add_river], side: 220, density: [0.6, 10]}
  ponds: {count: 22, land: lowland, edits: [add_pond, add_house], side: 220, density: [0.5, 10]}
  small_ponds: {count: 20, land: lowland, edits: [add_undergrowth, add_pond], side: 100, density: [2, 12]}
  forest_lakes: {count: 22, land: wooded, edits: [add_undergrowth, add_pond, add_lake], side: 250, density: [0.4, 6]}
  still_forest_lakes: {count: 36, land: wooded, edits: [add_undergrowth, add_still_lake], side: 240, density: [0.4, 6]}
  still_ponds: {count: 18, land: lowland, edits: [add_still_lake, add_house], side: 200, density: [0.5, 10]}
  fields_by_water: {count: 14, land: lowland, edits: [add_level_field, add_river], side: 240, density: [0.5, 8]}
  level_fields: {count: 22, land: lowland, edits: [add_level_field, add_house], side: 220, density: [0.4, 8]}
  playing_fields: {count: 12, land: flat, edits: [add_playing_field, add_house, add_hall], side: 220, density: [0.4, 12]}
  glades: {count: 6, land: wooded, edits: [add_playing_field, add_level_field], side: 220, density: [0.4, 8]}
  normalized_woods: {count: 4, land: wooded, edits: [normalize_heights], side: 160, density: [1, 12]}
  normalized_villages: {count: 8, land: flat, edits: [add_house, normalize_heights], side: 220, density: [0.4, 12]}

  # Bridges.
  river_bridges: {count: 30, land: lowland, edits: [add_river_bridge], side: 130, density: [1, 12]}
  long_bridges: {count: 30, land: lowland, edits: [add_long_bridge], side: 280, density: [0.5, 8]}
  cut_bridges: {count: 24, land: lowland, edits: [add_river_bridge], faults: [clip_to_corridor], side: 110, density: [2, 12]}
  viaducts: {count: 16, land: lowland, edits: [add_viaduct], side: 240, density: [0.5, 8]}
  overpasses: {count: 12, land: flat, edits: [add_bridges, add_embankment, add_street_wires], side: 200}
  sparse_overpasses: {count: 10, land: flat, edits: [add_bridges, add_embankment, add_embankment, add_hall], side: 340, density: [0.15, 3]}

  # Wires.
  street_wires: {count: 28, land: streets, side: 120, density: [3, 12],
    edits: [add_vehicles, add_street_wires, add_street_wires, add_street_wires, add_street_wires]}
  normalized_street_wires: {count: 20, land: streets, side: 140, density: [1.5, 12],
    edits: [add_house, normalize_heights, add_street_wires, add_street_wires, add_street_wires, add_street_wires]}
  corridors: {count: 12, land: lowland, edits: [add_power_corridor, add_undergrowth], side: 240, density: [1.5, 10]}
  single_return_corridors: {count: 22, land: wild, edits: [add_undergrowth, add_power_corridor],
    faults: [give_wires_single_returns], side: 240, density: [1.5, 10]}
  single_return_lines: {count: 8, land: wooded, edits: [add_hills, add_power_line],
    faults: [give_wires_single_returns], side: 200, density: [1, 10]}

  # Vehicles, fences and walls.
  yards: {count: 52, land: gardens, edits: [add_vehicles, add_fences], side: 80, density: [6, 25]}
  sparse_yards: {count: 10, land: gardens, edits: [add_vehicles, add_fences], side: 140, density: [1.5, 6]}

  # Faults of the scan.
  clouds: {count: 18, land: dense, faults: [add_cloud], side: 130, density: [1, 14]}
  photon_noise: {count: 20, land: dense, faults: [add_photon_noise], side: 100, density: [2, 20]}
  strips_apart: {count: 10, land: dense, faults: [misalign_strips], side: 110, density: [2, 16]}
  town_strips_apart: {count: 32, land: gardens, faults: [misalign_strips], side: 90, density: [4, 20]}
  blurred_hill_towns: {count: 36, land: streets, faults: [blur_positions], side: 240, density: [0.3, 1.5],
    edits: [add_hills, add_hills, add_terraces, add_embankment, add_hall, add_house, add_house, add_house, add_house]}
  blurred_earthworks: {count: 36, land: lowland, faults: [blur_positions], side: 420, density: [0.12, 0.8],
    edits: [add_hills, add_quarry, add_cliff, add_terraces, add_embankment, add_heap, add_house]}
