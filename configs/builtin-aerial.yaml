# The built-in model. `make model` trains it, going on from the weights of release 0.2.0 and anchored to them.
format_version: 1
data:
  classes:
    ground: [2]
    vegetation: [5, 3, 4]
    building: [6]
    other: [1]
    water: [9]
    wire: [14, 13]
    pylon: [15]
    bridge: [17]
    low_noise: [7]
    high_noise: [18]
  density: 25
  voxel_size: 0.625
  scales: 3
  context_network: context-1
  keep: [9, 13, 14, 15, 17]  # a producer draws these by hand, and finds more of them
  class_bias: {building: 0.35, other: -0.25, water: -1.4, wire: -1, bridge: -2}  # chosen on `val`
  priors: true
  check_feet: true
  train:
    - &france
      name: Varied
      path: aerial/
      classes: {ground: [2], vegetation: [3, 4, 5], building: [6], other: [1, 64], water: [9], wire: [14, 64], pylon: [15, 64], bridge: [17], low_noise: [7], high_noise: [18]}
      options: {copies: 2, turn: true, points: 600000}
      weight: 6
    - {<<: *france, options: {copies: 3, turn: true, relief: 0.8, density: [0.15, 25], strays: 0.02}, weight: 0.89}
    - {<<: *france, options: {copies: 3, turn: true, relief: 1.2, density: [0.15, 2], strays: 0.003}, weight: 0.5}
    # From above, grass is the surface.
    - &matched
      name: Varied
      path: aerial/
      classes: {ground: [2, 3], vegetation: [3, 4, 5], building: [6], other: [1, 64], water: [9], wire: [14, 64], pylon: [15, 64], bridge: [17], low_noise: [7], high_noise: [18]}
      options: {copies: 3, relief: 0.15, turn: true, photogrammetry: true, strays: 0.0005}
      weight: 0.78
    # Here 1 is trees as well as cars.
    - &netherlands
      name: Varied
      path: ahn/
      classes: {ground: [2], vegetation: [1], building: [6], other: [1], water: [9], wire: [1], bridge: [26], low_noise: [7], high_noise: [18]}
      options: {copies: 2, turn: true, points: 650000}
      weight: 2.4
    - {<<: *netherlands, options: {copies: 2, turn: true, density: [0.15, 3]}, weight: 0.59}
    - {<<: *netherlands, options: {files: [delft*], copies: 6, turn: true, photogrammetry: true, strays: 0.0005}, weight: 0.62}
    # Codes from 100 on stand for several classes.
    - &surveys
      name: Varied
      path: surveys/
      classes:
        ground: [2, 100]
        vegetation: [5, 100, 101, 102]
        building: [6, 102]
        other: [1, 100, 101, 102]
        water: [9]
        wire: [14, 101, 102]
        pylon: [15, 102]
        bridge: [17, 102]
        low_noise: [7]
        high_noise: [18]
      options: {files: [auckland*], copies: 1, turn: true, points: 800000}
      weight: 4
    - {<<: *surveys, options: {files: [slovenia*], copies: 2, turn: true, points: 500000}, weight: 5}
    - {<<: *surveys, options: {files: [autzen*, espoo*, florida*], copies: 2, turn: true, points: 550000}, weight: 5}
    - {<<: *surveys, options: {files: ["auckland_[efpsu]*", slovenia*], copies: 2, turn: true, relief: 0.7, density: [0.2, 10]}, weight: 1.4}
    - {<<: *surveys, options: {files: [slovenia*], copies: 4, turn: true, photogrammetry: true, strays: 0.0005}, weight: 0.62}
    # Narrowed, houses become huts and towers.
    - {<<: *surveys, options: {files: ["auckland_[efpsu]*", slovenia*], copies: 1, turn: true, stretch: [0.4, 0.7], density: [3, 30]}, weight: 1.4}
    - {<<: *france, options: {files: ["*campus*", "*montpellier*"], copies: 2, turn: true, stretch: [0.4, 0.7], density: [6, 30]}, weight: 1.1}
    # These producers left water just above the ground, or in it.
    - &lowland
      name: Varied
      path: surveys/
      classes: {ground: [2, 100], vegetation: [100, 102], building: [102], other: [100, 102], water: [100], wire: [102], bridge: [17, 102], low_noise: [7], high_noise: [18]}
      options: {files: [kentucky*, kranenburg*], copies: 2, turn: true, points: 450000}
      weight: 3.1
    # Here much of the ground was left in low vegetation.
    - &steep
      name: Varied
      path: steep/
      classes: {ground: [2, 3], vegetation: [3, 4, 5], low_noise: [7], high_noise: [18]}
      options: {copies: 8, turn: true, density: [0.4, 60]}
      weight: 2.2
    # Pieces of three whole surveys, which `benchmarks/whole_surveys.py` has put into the same codes.
    - &whole {<<: *surveys, path: whole/, options: {files: ["auckland_[0-9]*"], turn: true, points: 700000}, weight: 1.9}
    - {<<: *whole, options: {files: [auckland_sea*], turn: true, points: 60000}, weight: 0.5}
    - {<<: *whole, options: {files: [corridors*], copies: 4, turn: true, density: [3, 60], points: 1100000}, weight: 9}
    - {<<: *whole, options: {files: [gelsenkirchen*], copies: 2, turn: true, density: [3, 30], points: 600000}, weight: 2}
    # This producer left water as ground.
    - <<: *whole
      classes: {ground: [2, 100], vegetation: [5, 100, 102], building: [6, 102], other: [100, 102], water: [2], wire: [14, 102], bridge: [17, 102], low_noise: [7], high_noise: [18]}
      options: {files: [holtalen*], copies: 2, turn: true, density: [1.5, 40], points: 250000}
      weight: 0.9
    - {<<: *whole, options: {files: [gelsenkirchen*], copies: 5, turn: true, photogrammetry: true, strays: 0.0005}, weight: 0.5}
    - {<<: *surveys, options: {files: ["auckland_[efpsu]*"], copies: 4, turn: true, photogrammetry: true, strays: 0.0005}, weight: 0.6}
    # Ordinary simulated scenes.
    - {name: Simulated, options: {scenes: 30, density: [2.5, 30], strays: 0.01}, weight: 0.59}
    - {name: Simulated, options: {scenes: 40, density: [0.13, 2.5]}, weight: 0.87}
    - {name: Simulated, options: {scenes: 35, density: [1, 25], style: town}, weight: 0.8}
    - {name: Simulated, options: {scenes: 35, density: [0.8, 15], style: waterside}, weight: 0.84}
    - {name: Simulated, options: {scenes: 15, density: [1, 20], style: industrial}, weight: 0.7}
    - {name: Simulated, options: {scenes: 4, density: [1.2, 5], size: 340, style: industrial}, weight: 1.68}
    - {name: Simulated, options: {scenes: 25, density: [0.5, 15], style: plain, strays: 0.0005}, weight: 0.56}
    - {name: Simulated, options: {scenes: 6, density: [1, 6], size: 300, style: plain, strays: 0.0005}, weight: 0.81}
    - {name: Simulated, options: {scenes: 35, density: [3, 30], style: park}, weight: 1.4}
    - {name: Simulated, options: {scenes: 60, density: [8, 30], size: 50, rugged: true, plan_error: 0.16}, weight: 0.35}
    - {name: Simulated, options: {scenes: 18, density: [3, 20], style: forest}, weight: 0.98}
    - {name: Simulated, options: {scenes: 35, density: [0.13, 2], style: quarried}, weight: 0.84}
    - {name: Simulated, options: {scenes: 25, density: [0.2, 25], rugged: true, plan_error: 0.1}, weight: 0.7}
    - {name: Simulated, options: {scenes: 40, density: [5, 30], rugged: true, plan_error: 0.16}, weight: 0.56}
    - {name: Simulated, options: {scenes: 55, density: [10, 16], size: 80, style: town, photogrammetry: true, strays: 0.0005}, weight: 0.56}
    - {name: Simulated, options: {scenes: 13, density: [10, 16], size: 80, photogrammetry: true, strays: 0.0005}, weight: 0.67}
    # Hard scenes in real tiles.
    - {<<: *france, options: {copies: 4, turn: true, points: 200000, hard: [hedges+crowns+closed_canopy, closed_canopy, hedges+sheds+walls]}, weight: 2.1}
    - {<<: *surveys, options: {files: [slovenia*], copies: 5, turn: true, points: 200000, hard: [hedges+crowns+closed_canopy, sheds+walls+street_wires]}, weight: 2.24}
    - {<<: *surveys, options: {files: ["auckland_[efpsu]*", slovenia*], copies: 3, turn: true, density: [0.7, 6], hard: [crowns+closed_canopy, closed_canopy+street_wires]}, weight: 1.12}
    - {<<: *whole, options: {files: [gelsenkirchen*], copies: 7, turn: true, density: [3, 25], points: 120000, hard: [crops, solar_farms, pylons, stockpiles, hedges+crowns, vineyards+street_wires]}, weight: 0.7}
    - {<<: *france, options: {copies: 6, turn: true, density: [4, 30], points: 90000, hard: [photon_noise, cloud_layer, low_echoes]}, weight: 0.77}
    - {<<: *surveys, options: {files: ["auckland_[efpsu]*", slovenia*], copies: 3, turn: true, points: 90000, hard: [photon_noise, cloud_layer, low_echoes]}, weight: 0.63}
    # And in simulated ones.
    - {name: Simulated, options: {scenes: 45, density: [2, 25], hard: [photon_noise, cloud_layer, low_echoes]}, weight: 0.56}
    - {name: Simulated, options: {scenes: 150, density: [3, 25], style: plain, hard: [stockpiles, crops, solar_farms, stockpiles, crops]}, weight: 0.7}
    - {name: Simulated, options: {scenes: 90, density: [2, 25], hard: [crops, vineyards, greenhouses, solar_farms, stockpiles, dunes, snow, pits, railway_wires]}, weight: 0.63}
    - {name: Simulated, options: {scenes: 20, density: [3, 20], style: industrial, hard: containers}, weight: 0.56}
    - {name: Simulated, options: {scenes: 100, density: [2, 30], size: 90, hard: pylons}, weight: 0.55}
    - {name: Simulated, options: {scenes: 100, density: [4, 30], style: town, hard: [street_wires, hedges+crowns, sheds+walls, green_roofs, hedges+walls+street_wires]}, weight: 0.84}
    - {name: Simulated, options: {scenes: 30, density: [0.5, 4], hard: crowns+hedges}, weight: 0.7}
    - {name: Simulated, options: {scenes: 40, density: [10, 16], size: 80, style: town, photogrammetry: true, strays: 0.0005, hard: [crowns+walls, crowns+pits]}, weight: 0.7}
    - {name: Simulated, options: {scenes: 70, density: [1, 25], style: plain, plan_error: 0.16, hard: [headlands, crags]}, weight: 1.2}
    - {name: Simulated, options: {scenes: 160, density: [6, 30], size: 55, rugged: true, plan_error: 0.16, hard: [headlands, crags, headlands]}, weight: 1.1}
    - {name: Simulated, options: {scenes: 120, density: [1.5, 20], hard: [lakes, canals, lakes, dams, canals]}, weight: 0.6}
    - {name: Simulated, options: {scenes: 50, density: [10, 16], size: 70, photogrammetry: true, strays: 0.0005, hard: crowns}, weight: 0.5}
    - {name: Simulated, options: {scenes: 50, density: [8, 25], size: 70, style: park, hard: [sheds, crowns, green_roofs]}, weight: 0.6}
    - {name: Simulated, options: {scenes: 70, density: [1.5, 6], size: 150, style: waterside, hard: [crags+lakes, canals, lakes+pits]}, weight: 0.6}
    # With coordinates alone, a level yard is hard to tell from water, and is the likelier of the two.
    - {name: Simulated, options: {scenes: 120, density: [3, 16], size: 90, style: plain, range_noise: 0.05, bare: true, strays: 0.0005, hard: stockpiles}, weight: 0.6}
  val:
    - {<<: *surveys, name: Folder, options: {}}
dataloader:
  batchsize: 4
network:
  widths: [32, 64, 96, 128]
  blocks: [1, 1, 2, 3]
  head_width: 48
training:
  steps: 19000
  crop_cells: 3
  scored_points: 5000
  learning_rate: 0.003
  optimizer: {weight_decay: 0.1, decay_towards: start}
  precision: bfloat16
  anchor: 4
  consistency: 1
  crops_per_file: 10
  class_balance: 0.55
  class_weights: [1.1, 1, 1.5, 0.35, 0.7, 0.8, 1, 0.7, 0.5, 0.5]
  augmentation: {thinning: 0.25, tilt: 0.15, field_dropout: 0.3, mixed_sensors: 0.1, low_buildings: 0.2, bare_roofs: 0.2, strip_offsets: 0.1, wrong_context: 0.5, closed_crowns: 0.06}
